# @package _global_
defaults:
  - override /task: causal_lm

model: {_target_: tests.toys.Lm}
data:
  train: {_target_: tests.toys.Tokens}
  val: {_target_: tests.toys.Tokens, length: 9, seed: 1}
launch: {nproc: 2, threads: 1, timeout_s: 60}
loader: {workers: 0}
optimizer: {lr: 0.01, weight_decay: 0.1}
trainer: {batch_size: 5, max_steps: 6, log_every: 1}
