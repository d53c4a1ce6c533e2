# @package _global_
# A small diffusion model that draws digits, with a grid of its samples in TensorBoard. No download.
defaults:
  - /callbacks: sample_grid
  - override /model: denoiser
  - override /data: digits
  - override /task: diffusion
  - override /scheduler: cosine

launch: {nproc: 2, device: cpu}
optimizer: {lr: 5.0e-3}
scheduler: {warmup_steps: 20}
trainer: {batch_size: 64, val_batch_size: 90, max_steps: 1500, val_every: 500, ema_decay: 0.98}
