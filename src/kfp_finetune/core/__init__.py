"""Plumbing that every other package uses: locations, hashes, logs, secrets and processes."""
