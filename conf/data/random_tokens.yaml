# Random tokens, for measuring speed and memory. A model can learn nothing from them.
seq_len: 1024
vocab_size: 50304
train:
  _target_: harness.data.builtin.RandomTokens
  length: 1000000
  seq_len: ${data.seq_len}
  vocab_size: ${data.vocab_size}
val:
  _target_: harness.data.builtin.RandomTokens
  length: 8
  seq_len: ${data.seq_len}
  vocab_size: ${data.vocab_size}
