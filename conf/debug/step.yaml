# @package _global_
# One step, a short validation and a checkpoint: does everything run?
trainer:
  max_steps: 1
  max_val_samples: 16
