"""The typed config, its validation, and the functions that build the objects which it names.

No module in this package imports torch, so that the command line can check a config without waiting for that import.
"""
