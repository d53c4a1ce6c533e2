# @package _global_
# Distillation into a narrow CNN; set task.teacher_weights to a run of cnn_digits.
defaults:
  - override /model: cnn_small
  - override /data: digits
  - override /task: distillation
  - override /scheduler: cosine

task:
  teacher_weights: ???
model: {widths: [4, 8]}
launch: {nproc: 2, device: cpu}
optimizer: {lr: 5.0e-3}
scheduler: {warmup_steps: 10}
trainer: {batch_size: 64, max_epochs: 8}
