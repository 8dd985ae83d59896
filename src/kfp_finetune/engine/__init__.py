"""The training loop and the forward passes, as they run on each rank."""
