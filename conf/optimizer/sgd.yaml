_target_: torch.optim.SGD
lr: 0.1
weight_decay: 0.0
momentum: 0.0
dampening: 0.0
nesterov: false
