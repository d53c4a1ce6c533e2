# @package _global_
# Segmentation: each pixel is background, or ink of one of the ten digits. No download.
defaults:
  - override /model: fcn
  - override /data: digits
  - override /task: segmentation
  - override /scheduler: cosine

data:
  train: {target: mask}
  val: {target: mask}
launch: {nproc: 2, device: cpu}
optimizer: {lr: 5.0e-3}
scheduler: {warmup_steps: 10}
trainer: {batch_size: 64, max_epochs: 8}
