root: ???
train_size: 224
val_size: ${data.train_size}
augment: none # none, flip, shift, crop, randaugment or trivial
mixup: 0.0 # the Beta parameter; 0 is off
cutmix: 0.0
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
val_fraction: 0.1 # held out of each class if there is no val folder
split_seed: 0
skip_damaged: false
train:
  _target_: harness.data.image_folder.image_folder
  split: train
  root: ${data.root}
  mean: ${data.mean}
  std: ${data.std}
  val_fraction: ${data.val_fraction}
  split_seed: ${data.split_seed}
  skip_damaged: ${data.skip_damaged}
  size: ${data.train_size}
  augment: ${data.augment}
  mixup: ${data.mixup}
  cutmix: ${data.cutmix}
val:
  _target_: harness.data.image_folder.image_folder
  split: val
  root: ${data.root}
  mean: ${data.mean}
  std: ${data.std}
  val_fraction: ${data.val_fraction}
  split_seed: ${data.split_seed}
  skip_damaged: ${data.skip_damaged}
  size: ${data.val_size}
