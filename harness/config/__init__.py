"""The typed config, its validation, and the building of the objects that it names.

No module in this package imports torch, so that the command line can check a config without waiting for that import.
"""
