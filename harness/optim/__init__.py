"""The optimizer over a rank's shards, learning-rate schedules, and the moving average of the weights."""
