"""The functions that the public components run. ``make generate`` derives ``signatures.py``.

A parameter that is annotated with a group of settings becomes one KFP input for each setting.
"""
