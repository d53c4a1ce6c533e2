root: ??? # a folder with images/ and masks/
classes: null # the names of the masks' values from 0 up, or a mapping from each name to its value or colour
skip_unmasked: false # whether to leave out images that have no mask
val_fraction: 0.1 # the share that is held out for validation if there is no val folder
split_seed: 0
train_size: 256
val_size: ${data.train_size}
mean: null # null is a transformers model's own, and otherwise ImageNet's; likewise for std
std: null
squash: null # false pads images to the square; null stretches them
augment: none # none, flip, shift or crop; or settings, such as data.augment.color_jitter=0.4
transform: null # a v2 transform of the image and its target, by its _target_
val_transform: null
pixel_range: null # the pixel value of white in images with more than 8 bits; null infers it
train:
  _target_: harness.data.mask_folder.mask_folder
  split: train
  root: ${data.root}
  class_values: ${data.classes}
  skip_unmasked: ${data.skip_unmasked}
  val_fraction: ${data.val_fraction}
  split_seed: ${data.split_seed}
  mean: ${data.mean}
  std: ${data.std}
  squash: ${data.squash}
  val_transform: ${data.val_transform}
  pixel_range: ${data.pixel_range}
  augment: ${data.augment}
  transform: ${data.transform}
  size: ${data.train_size}
val:
  _target_: harness.data.mask_folder.mask_folder
  split: val
  root: ${data.root}
  class_values: ${data.classes}
  skip_unmasked: ${data.skip_unmasked}
  val_fraction: ${data.val_fraction}
  split_seed: ${data.split_seed}
  mean: ${data.mean}
  std: ${data.std}
  squash: ${data.squash}
  val_transform: ${data.val_transform}
  pixel_range: ${data.pixel_range}
  size: ${data.val_size}
