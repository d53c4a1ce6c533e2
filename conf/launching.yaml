# What training and evaluation share of Hydra's own settings.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null # the harness writes .hydra/ itself, once it knows that the folder is not another run's
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
    subdir: ${job_folder:}
  callbacks:
    announce:
      _target_: harness.cli.sweeps.Announce
