name: bf16
