stop_at:
  _target_: harness.callbacks.stop_at.StopAt
  metric: ??? # such as val/accuracy
  above: null
  below: null
