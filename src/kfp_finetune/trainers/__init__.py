"""Trainers other than this library's own loop."""
