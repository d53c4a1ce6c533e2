_target_: harness.optim.sam.SAM
base: sgd # or adamw, for which momentum is the first beta
rho: 0.05
lr: 0.1
weight_decay: 0.0
momentum: 0.9
