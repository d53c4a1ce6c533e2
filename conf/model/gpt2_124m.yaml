_target_: harness.models.gpt.GPT
vocab_size: auto
seq_len: auto
layers: 12
width: 768
heads: 12
dropout: 0.0
