sources: {} # each entry is NAME: {path: PATH, weight: 1}, plus any settings of that source's kind of data
# The settings below apply to every source that takes them, unless the source sets its own value.
# Null leaves each source with the default for its kind of data.
val_fraction: null
tokenizer: ${oc.select:model.name,null}
seq_len: null
pack: null
train_size: auto # image_folder.yaml explains the image settings from here on
val_size: ${data.train_size}
augment: none
mixup: 0.0
cutmix: 0.0
transform: null # a transform of each training image, by its _target_
val_transform: null # a transform of each validation image, by its _target_
mean: auto
std: auto
crop_fraction: null
interpolation: null
squash: null
pixel_range: null
skip_damaged: false
train:
  _target_: harness.data.mixture.mixture
  _recursive_: false
  split: train
  sources: ${data.sources}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  seq_len: ${data.seq_len}
  pack: ${data.pack}
  mean: ${data.mean}
  std: ${data.std}
  crop_fraction: ${data.crop_fraction}
  interpolation: ${data.interpolation}
  squash: ${data.squash}
  pixel_range: ${data.pixel_range}
  skip_damaged: ${data.skip_damaged}
  augment: ${data.augment}
  mixup: ${data.mixup}
  cutmix: ${data.cutmix}
  transform: ${data.transform}
  val_transform: ${data.val_transform}
  size: ${data.train_size}
val:
  _target_: harness.data.mixture.mixture
  _recursive_: false
  split: val
  sources: ${data.sources}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  seq_len: ${data.seq_len}
  pack: ${data.pack}
  mean: ${data.mean}
  std: ${data.std}
  crop_fraction: ${data.crop_fraction}
  interpolation: ${data.interpolation}
  squash: ${data.squash}
  pixel_range: ${data.pixel_range}
  skip_damaged: ${data.skip_damaged}
  size: ${data.val_size}
  val_transform: ${data.val_transform}
