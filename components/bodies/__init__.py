"""What each public component runs. ``make generate`` writes ``signatures.py`` from these.

A parameter that is annotated with a group of settings becomes one KFP input for each setting.
"""
