_target_: torch.optim.Adafactor
lr: 1.0e-2
weight_decay: 0.0
beta2_decay: -0.8
d: 1.0
