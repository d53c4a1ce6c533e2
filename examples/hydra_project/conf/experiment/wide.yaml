# @package _global_
extra:
  width: 64
trainer:
  max_epochs: 20
