# @package _global_
# A byte-level GPT on the manual that ships with Python. No download or extra package.
defaults:
  - override /model: gpt_tiny
  - override /data: python_manual
  - override /task: causal_lm
  - override /scheduler: cosine

optimizer:
  lr: 3.0e-3
  weight_decay: 0.1
scheduler:
  warmup_steps: 30
  min_ratio: 0.1
trainer:
  batch_size: 16
  max_steps: 600
  val_every: 150
  clip_norm: 1.0
