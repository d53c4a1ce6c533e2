_target_: harness.models.gpt.GPT
vocab_size: auto
seq_len: auto
layers: 6
width: 256
heads: 4
dropout: 0.0
