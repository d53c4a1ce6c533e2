# @package _global_
# Regression: predict a digit's value. No download.
defaults:
  - override /model: cnn_small
  - override /data: digits
  - override /task: regression
  - override /scheduler: cosine

data:
  train: {target: value}
  val: {target: value}
model: {num_classes: 1}
launch: {nproc: 2, device: cpu}
optimizer: {lr: 5.0e-3}
scheduler: {warmup_steps: 10}
trainer: {batch_size: 64, max_epochs: 8}
