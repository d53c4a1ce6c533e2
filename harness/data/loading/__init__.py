"""From a dataset to each rank's batches: the order of samples, loader workers and streams."""
