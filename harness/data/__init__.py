"""Datasets, and the order in which ranks take their samples."""
