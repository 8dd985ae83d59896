"""The metrics by which answers are scored."""
