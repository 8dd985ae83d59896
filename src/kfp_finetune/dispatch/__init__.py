"""How a step has ranks do a task: as a job, or in its own process."""
