sources: {} # NAME: {path: PATH, weight: 1}, and any settings of its kind of data
# The rest hold for each source that takes them and has none of its own. Null is its kind's default.
val_fraction: null
tokenizer: ${oc.select:model.name,null}
seq_len: null
pack: null
train_size: auto # these are as in image_folder
val_size: ${data.train_size}
augment: none
mixup: 0.0
cutmix: 0.0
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
