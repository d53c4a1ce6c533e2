"""Saving, finding, verifying and pruning a run's checkpoints, which docs/checkpoints.md describes.

`format/` reads and writes the files of one checkpoint. `remote/` uploads checkpoints to object storage, and downloads
them from there.
"""
