"""Finding the model or dataset that a location names, and downloading it into the store."""
