"""The record that each run leaves, and telling people of it."""
