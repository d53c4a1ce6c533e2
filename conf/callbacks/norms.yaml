norms:
  _target_: harness.callbacks.norms.Norms
  every: null # steps; null: trainer.log_every
  depth: null # how many parts of a name make a layer: 2 gives blocks.0. Null: each module that has parameters.
