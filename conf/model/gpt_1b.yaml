_target_: harness.models.gpt.GPT
vocab_size: auto
seq_len: auto
layers: 18
width: 2048
heads: 16
dropout: 0.0
