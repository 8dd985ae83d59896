"""What a model's files say about it, read without loading the model. This needs no torch."""
