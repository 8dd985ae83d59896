"""Tiny models, servers and references that the tests share."""
