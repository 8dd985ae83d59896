"""The arithmetic that a step and its ranks must agree on: schedule, memory and layout."""
