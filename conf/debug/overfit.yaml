# @package _global_
# Train on one batch over and over. The training loss should fall to about zero.
scheduler:
  name: constant
  warmup_steps: 0
trainer:
  max_train_samples: ${trainer.batch_size}
  max_val_samples: 64
  max_steps: 200
  max_epochs: null
  val_every: 200
  shuffle: false
