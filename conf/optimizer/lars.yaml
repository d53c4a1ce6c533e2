# Needs the timm extra.
_target_: timm.optim.Lars
lr: 1.0
weight_decay: 1.0e-4 # only parameters with weight decay get the trust ratio
momentum: 0.9
nesterov: false
trust_coeff: 1.0e-3
