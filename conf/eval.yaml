# Here `harness_defaults` is the config stored in the checkpoint. Choosing a group replaces that section of the config.
defaults:
  - harness_defaults
  - launching
  - engine: null
  - precision: null
  - task: null
  - model: null
  - data: null
  - _self_

hydra:
  help:
    template: |
      Evaluate a checkpoint, with the config stored in it.

        python eval.py checkpoint=PATH                 a checkpoint, or a run folder's latest
        python eval.py checkpoint=RUN which=best       the run's best
        python eval.py checkpoint=RUN engine=ddp launch.nproc=1 precision=fp32
        python eval.py checkpoint=RUN data.root=other/images predictions=out.csv
        python eval.py checkpoint=RUN split=test       the test set, or one of data.val_sets
        python eval.py checkpoint=RUN ema=false        the weights, where the run kept a moving average

      Any key of the stored config can be overridden; add --cfg job to print it.
