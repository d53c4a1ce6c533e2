path: ??? # a file, a folder, a pattern, or a list of them
val_path: null
val_fraction: 0.1 # held out by content if there is no val_path
split_seed: 0
image_column: null # a member's extension; null takes the first image
label_column: label # the .cls member, another extension, or a field of the .json member
odd_labels: null # refuse, drop or keep labels such as NA
transform: null # the dotted name of a function from a record to a sample, in place of all the image settings
tokenizer: ${oc.select:model.name,bytes} # for shards with texts and no images
seq_len: 256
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
  _target_: harness.data.image_shards.webdataset
  split: train
  path: ${data.path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  split_seed: ${data.split_seed}
  image_column: ${data.image_column}
  label_column: ${data.label_column}
  odd_labels: ${data.odd_labels}
  transform: ${data.transform}
  tokenizer: ${data.tokenizer}
  seq_len: ${data.seq_len}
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
  _target_: harness.data.image_shards.webdataset
  split: val
  path: ${data.path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  split_seed: ${data.split_seed}
  image_column: ${data.image_column}
  label_column: ${data.label_column}
  odd_labels: ${data.odd_labels}
  transform: ${data.transform}
  tokenizer: ${data.tokenizer}
  seq_len: ${data.seq_len}
  mean: ${data.mean}
  std: ${data.std}
  crop_fraction: ${data.crop_fraction}
  interpolation: ${data.interpolation}
  squash: ${data.squash}
  pixel_range: ${data.pixel_range}
  skip_damaged: ${data.skip_damaged}
  size: ${data.val_size}
