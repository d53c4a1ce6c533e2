"""Turns a dataset into each rank's batches. The rest of the harness goes through `source.DataSource`.

- `splits` builds a dataset from its config, and wraps it with its collate function in a `batches.Split`.
- `order` decides which samples make up each global batch, and which of them each rank gets. `samplers` draws
  samples by weight, or draws each one several times in a row.
- `batches`, `mixing` and `streams` load the batches of a map-style dataset, a mixture and an iterable dataset.
- `workers` runs the loading in worker processes, and `transport` sends their batches back.
- `fingerprints` and `sizes` inspect a dataset, for checkpoints and for estimates of memory.
"""
