"""The native schedule: torch's `fully_shard` or DDP runs the model with its own hooks, through public calls.

Both libraries hang or silently give wrong results on unusual models, such as one that skips blocks. So *guards* check
each run of the model, and stop an unusual model with an error. If the model is known to be *static*, as static.py
defines it, the guards need no communication between the ranks.
"""
