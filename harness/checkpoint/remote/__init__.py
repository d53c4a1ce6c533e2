"""Checkpoints at an fsspec URL: uploading them to a run's remote copy, called its mirror, and downloading them."""
