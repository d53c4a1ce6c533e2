# @package _global_
# ResNet-18 on CIFAR-10, for a GPU.
defaults:
  - override /model: resnet18
  - override /data: cifar10
  - override /optimizer: sgd
  - override /scheduler: cosine

task:
  label_smoothing: 0.1
optimizer:
  lr: 0.2
  momentum: 0.9
  nesterov: true
  weight_decay: 5.0e-4
scheduler:
  warmup_steps: 400
trainer:
  batch_size: 256
  max_epochs: 50
  channels_last: true
