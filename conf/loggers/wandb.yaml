# Any other argument of wandb.init can be added, as in +loggers.wandb.tags=[a,b].
wandb:
  _target_: harness.reporting.loggers.wandb.WandB
  project: null # null: $WANDB_PROJECT, or fsdp-harness
  entity: null
  name: null # null: the name of the run's folder
  group: null # null: the name of the sweep's folder
  mode: null # online or offline; null: $WANDB_MODE
