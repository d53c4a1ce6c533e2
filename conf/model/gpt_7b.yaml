_target_: harness.models.gpt.GPT
vocab_size: auto
seq_len: auto
layers: 32
width: 4096
heads: 32
dropout: 0.0
