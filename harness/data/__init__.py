"""The datasets that configs name. Their paths are stored in checkpoints, so they never move."""
