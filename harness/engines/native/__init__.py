"""The native schedule: torch's `fully_shard` or DDP runs the model with its own hooks, through public calls.

Both libraries silently go wrong or hang on unusual models, so guards stop such a model with an error. For a model that
is known to be static, the guards send nothing between ranks.
"""
