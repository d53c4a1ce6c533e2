# Any other argument of wandb.init can be added, as in +loggers.wandb.tags=[a,b].
wandb:
  _target_: harness.reporting.loggers.wandb.WandB
  project: null # null means $WANDB_PROJECT, or else fsdp-harness
  entity: null
  name: null # null means the name of the run's folder
  group: null # null means the name of the sweep's folder
  mode: null # online or offline; null means $WANDB_MODE
