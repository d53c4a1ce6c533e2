# @package _global_
defaults:
  - override /task: null

model: {_target_: pairs.Towers}
task: {_target_: pairs.Contrastive}
data:
  train: {_target_: pairs.views, count: 2000, seed: 0}
  val: {_target_: pairs.views, count: 201, seed: 1}
  test: {seed: 2}
launch: {nproc: 2}
optimizer: {lr: 0.01}
trainer: {batch_size: 100, max_epochs: 3}
