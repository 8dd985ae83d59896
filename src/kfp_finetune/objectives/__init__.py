"""The objectives beyond supervised fine-tuning. ``engine/objective.py`` has their interface."""
