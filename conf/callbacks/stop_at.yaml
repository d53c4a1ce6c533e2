stop_at:
  _target_: harness.callbacks.stop_at.StopAt
  metric: ??? # the validation metric to watch, such as val/accuracy
  above: null
  below: null
