"""Checkpoints at an fsspec URL: the mirror of a run, and downloads."""
