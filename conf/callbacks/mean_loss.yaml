mean_loss:
  _target_: harness.callbacks.mean_loss.MeanLoss
  every: null # steps; null: trainer.log_every
