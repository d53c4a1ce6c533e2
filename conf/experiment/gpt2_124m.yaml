# @package _global_
# A GPT of GPT-2's smallest size, for a GPU.
defaults:
  - override /model: gpt2_124m
  - override /data: random_tokens
  - override /task: causal_lm
  - override /scheduler: cosine

# Random tokens only measure speed and memory. For real training, add: data=text data.path=... data.tokenizer=...
data:
  seq_len: 1024
engine:
  compile: true
optimizer:
  lr: 6.0e-4
  weight_decay: 0.1
scheduler:
  warmup_steps: 200
  min_ratio: 0.1
trainer:
  batch_size: 512
  micro_batch_size: 16
  max_steps: 5000
  val_every: 500
  clip_norm: 1.0
