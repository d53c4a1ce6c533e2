# `auto` and null are a published model's own values; for other models, those in the comments.
root: ???
train_size: auto # 224
val_size: ${data.train_size}
augment: none # none, flip, shift, crop, randaugment or trivial
mixup: 0.0 # the Beta parameter; 0 is off
cutmix: 0.0
mean: auto # ImageNet's
std: auto
crop_fraction: null # 1; the share of the shorter side that the centre crop keeps
interpolation: null # bilinear
squash: null # false; whether both sides are resized to one length
val_fraction: 0.1 # held out by content if there is no val folder
split_seed: 0
skip_damaged: false
split_by: null # content; position is the first release's way, which its runs keep
pixel_range: null # the value that is white in images of over 8 bits; null infers it
train:
  _target_: harness.data.image_folder.image_folder
  split: train
  root: ${data.root}
  mean: ${data.mean}
  std: ${data.std}
  crop_fraction: ${data.crop_fraction}
  interpolation: ${data.interpolation}
  squash: ${data.squash}
  val_fraction: ${data.val_fraction}
  split_seed: ${data.split_seed}
  skip_damaged: ${data.skip_damaged}
  size: ${data.train_size}
  augment: ${data.augment}
  mixup: ${data.mixup}
  cutmix: ${data.cutmix}
  split_by: ${data.split_by}
  pixel_range: ${data.pixel_range}
val:
  _target_: harness.data.image_folder.image_folder
  split: val
  root: ${data.root}
  mean: ${data.mean}
  std: ${data.std}
  crop_fraction: ${data.crop_fraction}
  interpolation: ${data.interpolation}
  squash: ${data.squash}
  val_fraction: ${data.val_fraction}
  split_seed: ${data.split_seed}
  skip_damaged: ${data.skip_damaged}
  size: ${data.val_size}
  split_by: ${data.split_by}
  pixel_range: ${data.pixel_range}
