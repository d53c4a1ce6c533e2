# @package _global_
# A small CNN on scikit-learn's digits, on 2 CPU ranks. Takes seconds. No download.
defaults:
  - override /model: cnn_small
  - override /data: digits
  - override /scheduler: cosine

launch:
  nproc: 2
  device: cpu
optimizer:
  lr: 5.0e-3
scheduler:
  warmup_steps: 10
trainer:
  batch_size: 64
  max_epochs: 8
