sample_grid:
  _target_: harness.callbacks.sample_grid.SampleGrid
  count: 32
  every: null # the steps between grids; null means after each validation
