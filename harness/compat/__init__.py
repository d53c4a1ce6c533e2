"""Every patch of a library, and every private name that is used outside an engine.

Importing these modules changes nothing. tests/compat/test_private_names.py lists the names, and fails when one moves.
"""
