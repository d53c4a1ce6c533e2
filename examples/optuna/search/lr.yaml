# @package _global_
# With the optuna extra:
#   python train.py -m --config-dir examples/optuna +experiment=cnn_digits +search=lr
defaults:
  - override /hydra/sweeper: optuna

trainer:
  monitor: val/loss # each job returns its best value of this

hydra:
  sweeper:
    direction: minimize
    n_trials: 12
    n_jobs: 1
    sampler:
      seed: 0
    params:
      optimizer.lr: tag(log, interval(1e-4, 1e-1))
      optimizer.weight_decay: choice(0.0, 0.01, 0.1)
