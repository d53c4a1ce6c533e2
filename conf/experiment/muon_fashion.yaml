# @package _global_
# A CNN with Muon on Fashion-MNIST: under five minutes on 2 sharded CPU ranks.
# On a CPU with no bf16 units, precision=fp32 is faster.
defaults:
  - override /model: cnn_mirrored
  - override /data: fashion_mnist
  - override /engine: fairscale
  - override /precision: bf16
  - override /optimizer: muon
  - override /scheduler: linear

data:
  held_out: 0 # for tuning: hold out this many training images, and validate on them instead of the test images
  train:
    held_out: ${data.held_out}
  val:
    held_out: ${data.held_out}
engine:
  wrap: []
task:
  label_smoothing: 0.1
optimizer:
  lr: 0.018
  weight_decay: 0.05
  momentum: 0.8
scheduler:
  warmup_steps: 20
trainer:
  batch_size: 512
  max_epochs: 12
  val_every: 10000 # more steps than the run has, so it validates only at the end
launch:
  nproc: 2
  device: cpu
