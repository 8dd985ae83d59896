"""The record of how each run went, and the webhook that reports it."""
