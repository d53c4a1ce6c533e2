# Muon for hidden matrices and convolutions; AdamW for embeddings, heads and vectors.
_target_: harness.optim.muon.Muon
lr: 1.0e-3
weight_decay: 0.01
momentum: 0.95
nesterov: true
ns_steps: 5
ns_dtype: null # the Newton-Schulz dtype; null means float32 under precision=fp32 and on CPU, otherwise bfloat16
adjust_lr_fn: match_rms_adamw # lets Muon use AdamW's lr and decay; with `original`, try lr 0.02 and set adamw_lr
adamw_lr: null # the learning rate of the parameters that AdamW updates; null means lr
betas: [0.9, 0.95]
eps: 1.0e-8
