# With a published model, image settings that are `auto` or null take the values that the model was published with.
# With any other model, they take the fallbacks in the comments.
root: ???
train_size: auto # fallback: 224
val_size: ${data.train_size}
augment: none # none, flip, shift, crop, randaugment or trivial; or settings, such as data.augment.re_prob=0.25
mixup: 0.0 # the parameter of mixup's Beta distribution; 0 turns mixup off
cutmix: 0.0
transform: null # a transform of each training image, by its _target_
val_transform: null # a transform of each validation image, by its _target_
mean: auto # fallback: ImageNet's mean, and likewise for std
std: auto
crop_fraction: null # the share of the shorter side that the centre crop keeps; fallback: 1
interpolation: null # fallback: bilinear
squash: null # whether both sides are resized to one length, ignoring the aspect ratio; fallback: false
val_fraction: 0.1 # the share that is held out for validation if there is no val folder
split_seed: 0
skip_damaged: false
split_by: null # what decides which samples are held out: their `content` or their `position`; null means content
pixel_range: null # the pixel value of white in images with more than 8 bits; null infers it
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
  transform: ${data.transform}
  val_transform: ${data.val_transform}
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
  val_transform: ${data.val_transform}
