# @package _global_
# Make one step, a short validation and a checkpoint, to check that everything runs.
trainer:
  max_steps: 1
  max_val_samples: 16
