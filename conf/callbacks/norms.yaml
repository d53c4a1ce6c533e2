norms:
  _target_: harness.callbacks.norms.Norms
  every: null # the steps between reports; null means trainer.log_every
  depth: null # the parts of a name that make a layer: 2 gives blocks.0; null means each module with parameters
