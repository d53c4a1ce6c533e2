"""Readers for the file formats of users' data, and the cache of the indexes and tokens derived from those files."""
