"""What every engine applies to a model's blocks: activation checkpointing, compilation and mixed precision."""
