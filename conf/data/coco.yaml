path: ??? # the training annotations, such as annotations/instances_train2017.json
val_path: null
root: null # the folder of the images; null looks around the annotations
val_root: null # the same for the validation images, if they lie elsewhere
val_fraction: 0.1 # the share that is held out for validation if there is no val_path
split_seed: 0
train_size: 640
val_size: ${data.train_size}
mean: null # null is a transformers model's own, and otherwise 0, with a std of 1
std: null
squash: null # whether images are stretched to the square, and not padded; null does so for transformers' models
augment: none # none, flip, shift or crop; or settings, such as data.augment.color_jitter=0.4
transform: null # a v2 transform of the image and its target, by its _target_
val_transform: null
pixel_range: null # the pixel value of white in images with more than 8 bits; null infers it
train:
  _target_: harness.data.coco.coco
  split: train
  path: ${data.path}
  val_path: ${data.val_path}
  root: ${data.root}
  val_root: ${data.val_root}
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
  _target_: harness.data.coco.coco
  split: val
  path: ${data.path}
  val_path: ${data.val_path}
  root: ${data.root}
  val_root: ${data.val_root}
  val_fraction: ${data.val_fraction}
  split_seed: ${data.split_seed}
  mean: ${data.mean}
  std: ${data.std}
  squash: ${data.squash}
  val_transform: ${data.val_transform}
  pixel_range: ${data.pixel_range}
  size: ${data.val_size}
