"""Every patch of a library, and every private name of a library that is used outside an engine.

Importing these modules changes nothing: a patch takes effect only when its function is called.
tests/compat/test_private_names.py lists the private names, and fails when a library moves one.
"""
