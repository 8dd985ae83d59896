"""What a rank does with each kind of task."""
