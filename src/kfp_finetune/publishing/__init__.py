"""Publishing a model as a version, copying and serving it, and deleting old store entries."""
