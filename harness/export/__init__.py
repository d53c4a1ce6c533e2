"""`harness export`: writing a checkpoint as a file, a model folder or an adapter. Start at `exporter.export`."""
