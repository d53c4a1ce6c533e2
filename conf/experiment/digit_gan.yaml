# @package _global_
# A small GAN that draws digits, with a grid of its samples in TensorBoard. No download.
defaults:
  - /callbacks: sample_grid
  - override /model: gan
  - override /data: digits
  - override /task: gan

launch: {nproc: 2, device: cpu}
optimizer: {lr: 1.0e-3, betas: [0.5, 0.999], weight_decay: 0.0}
param_groups:
  - {match: discriminator, lr: 2.0e-3}
trainer: {batch_size: 64, max_steps: 1500, val_every: 250, ema_decay: 0.98}
