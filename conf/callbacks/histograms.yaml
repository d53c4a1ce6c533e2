histograms:
  _target_: harness.callbacks.histograms.Histograms
  every: 100 # the steps between histograms
