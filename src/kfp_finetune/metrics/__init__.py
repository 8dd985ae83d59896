"""The metrics that score a model's answers."""
