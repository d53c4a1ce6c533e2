train:
  _target_: harness.data.builtin.digits
  split: train
val:
  _target_: harness.data.builtin.digits
  split: val
