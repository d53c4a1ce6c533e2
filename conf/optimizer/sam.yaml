_target_: harness.optim.sam.SAM
base: sgd # or adamw, for which momentum is the first beta
rho: 0.05
lr: 0.1
weight_decay: null # the base optimizer's own: 0 for sgd, and 0.01 for adamw
momentum: 0.9
