# `harness_defaults` is generated from harness/config/schema.py. `--cfg job` prints it, and docs/config.md explains it.
defaults:
  - harness_defaults
  - launching
  - engine: fsdp2
  - precision: auto
  - task: classification
  - optimizer: adamw
  - scheduler: constant
  - model: null
  - data: null
  - _self_

hydra:
  help:
    template: |
      Train a model under FSDP or DDP.

        python train.py +experiment=cnn_digits                      or: harness train ...
        python train.py +experiment=gpt_bytes engine=fairscale precision=bf16 launch.nproc=2
        python train.py -m +experiment=cnn_digits optimizer.lr=1e-3,3e-3 seed=0,1      a sweep
        python train.py +experiment=gpt_bytes hydra.run.dir=runs/a resume=auto         start or go on
        python train.py --config-dir my_conf +experiment=mine +debug=step              your own, one step

      `harness verify` and `harness plan` take the same arguments.
      Exit status: 0 done, 2 bad config or input, 1 failed while running, 128+N stopped by signal N.

      == Groups: choose with GROUP=NAME, or +experiment=NAME and +debug=NAME ==
      $APP_CONFIG_GROUPS
      == Settings: change with KEY=VALUE; docs/config.md explains each ==
      $CONFIG
