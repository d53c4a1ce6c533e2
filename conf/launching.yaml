# Hydra's own settings, which config.yaml, eval.yaml and predict.yaml share.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null # the harness writes .hydra/ itself, after checking that no other run uses the folder
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
    subdir: ${job_folder:}
  callbacks:
    announce:
      _target_: harness.cli.sweeps.Announce
