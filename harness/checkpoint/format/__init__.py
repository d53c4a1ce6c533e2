"""The files of one checkpoint: tensors in torch's distributed format, an index, and a manifest."""
