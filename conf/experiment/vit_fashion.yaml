# @package _global_
# A small vision transformer on Fashion-MNIST.
defaults:
  - override /model: vit_tiny
  - override /data: fashion_mnist
  - override /scheduler: cosine

optimizer:
  lr: 2.0e-3
  weight_decay: 0.05
scheduler:
  warmup_steps: 200
trainer:
  batch_size: 128
  max_epochs: 5
  clip_norm: 1.0
