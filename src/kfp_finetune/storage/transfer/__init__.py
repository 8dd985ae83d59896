"""Copying files from the Hub or from S3, with retries and checksums."""
