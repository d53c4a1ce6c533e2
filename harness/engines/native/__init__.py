"""The native schedule: `fully_shard` or DDP by their public calls, with guards that send nothing between ranks."""
