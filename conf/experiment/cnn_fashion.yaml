# @package _global_
# A 3-layer CNN on Fashion-MNIST. Takes minutes on a CPU.
defaults:
  - override /model: cnn
  - override /data: fashion_mnist
  - override /scheduler: cosine

optimizer:
  lr: 3.0e-3
  weight_decay: 0.05
scheduler:
  warmup_steps: 100
trainer:
  batch_size: 128
  max_epochs: 5
  channels_last: true
