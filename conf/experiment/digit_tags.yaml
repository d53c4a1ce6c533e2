# @package _global_
# Multi-label: whether a digit is even, prime, above four or has a loop. No download.
defaults:
  - override /model: cnn_small
  - override /data: digits
  - override /task: multilabel
  - override /scheduler: cosine

data:
  train: {target: properties}
  val: {target: properties}
launch: {nproc: 2, device: cpu}
optimizer: {lr: 5.0e-3}
scheduler: {warmup_steps: 10}
trainer: {batch_size: 64, max_epochs: 8}
