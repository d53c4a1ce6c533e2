defaults:
  - model: mlp
  - data: spirals
  - optimizer: adamw
  - paths@extra.paths: local
  - _self_
  - experiment: null

extra:
  width: 32

trainer:
  batch_size: 64
  max_epochs: 10
  clip_norm: 1.0

hydra:
  run:
    dir: ${extra.paths.runs}/${hydra:runtime.choices.model}-${extra.width}
