"""Saving, finding, verifying and pruning a run's checkpoints, which docs/checkpoints.md describes.

`format/` has the files of one checkpoint, and `remote/` the copies in object storage.
"""
