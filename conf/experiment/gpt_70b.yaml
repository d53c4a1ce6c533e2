# @package _global_
# A GPT of 70 billion parameters, for a cluster. Try `harness plan` first.
defaults:
  - override /model: gpt_70b
  - override /data: random_tokens
  - override /task: causal_lm
  - override /scheduler: cosine

# Random tokens only measure speed and memory. For real training, add: data=text data.path=... data.tokenizer=...
data:
  seq_len: 4096
engine:
  compile: true
  activation_checkpointing: true
optimizer:
  lr: 1.5e-4
  weight_decay: 0.1
scheduler:
  warmup_steps: 200
  min_ratio: 0.1
trainer:
  batch_size: 1024
  micro_batch_size: 2
  max_steps: 5000
  val_every: 500
  clip_norm: 1.0
