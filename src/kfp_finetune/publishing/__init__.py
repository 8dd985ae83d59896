"""Versions of a model in the store, their copies elsewhere, and what the store may forget."""
