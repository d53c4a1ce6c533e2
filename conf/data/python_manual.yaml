seq_len: 128
train:
  _target_: harness.data.text.python_manual
  split: train
  seq_len: ${data.seq_len}
val:
  _target_: harness.data.text.python_manual
  split: val
  seq_len: ${data.seq_len}
