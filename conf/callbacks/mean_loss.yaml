mean_loss:
  _target_: harness.callbacks.mean_loss.MeanLoss
  every: null # the steps between reports; null means trainer.log_every
