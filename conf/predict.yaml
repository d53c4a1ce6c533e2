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
      Predict on data with no labels, with the config stored in a checkpoint.

        harness predict checkpoint=RUN input=photos/ predictions=out.csv             every image in and below a folder
        harness predict checkpoint=RUN which=best input=new.csv predictions=out.jsonl    a table of texts
        harness predict checkpoint=RUN input._target_=my.Samples predictions=out.pt      a dataset of your own

      Any key of the stored config can be overridden, such as launch.nproc or trainer.val_batch_size.
