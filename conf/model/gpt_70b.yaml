_target_: harness.models.gpt.GPT
vocab_size: auto
seq_len: auto
layers: 86
width: 8192
heads: 64
dropout: 0.0
