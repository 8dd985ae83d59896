"""Finding the model or dataset that a location names, and bringing it into the store."""
