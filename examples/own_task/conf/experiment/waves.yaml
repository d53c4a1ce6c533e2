# @package _global_
defaults:
  - override /task: null

model: {_target_: waves.network, width: 64}
task: {_target_: waves.Regression}
data:
  train: {_target_: waves.Waves, count: 2048, seed: 0}
  val: {_target_: waves.Waves, count: 256, seed: 1}
launch: {nproc: 2, device: cpu}
optimizer: {lr: 0.01}
trainer: {batch_size: 64, max_epochs: 3}
