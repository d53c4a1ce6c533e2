# Needs the timm extra.
_target_: timm.optim.Lamb
lr: 1.0e-3
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1.0e-6
max_grad_norm: 1.0
