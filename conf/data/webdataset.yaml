path: ??? # a file, a folder, a glob pattern, or a list of them
val_path: null
val_fraction: 0.1 # the share that is held out for validation, by a hash of the content, if there is no val_path
split_seed: 0
image_column: null # the file extension of a sample's image; null takes the sample's first image
label_column: label # `label` reads a sample's .cls file; or name another extension, or a field of its .json file
odd_labels: null # whether to `refuse`, `drop` or `keep` labels that look missing, such as NA; null means refuse
transform: null # a transform of each training image, by its _target_; or the name of a function from a record to a sample
tokenizer: ${oc.select:model.name,bytes} # used for shards that have texts and no images
seq_len: 256
train_size: auto # image_folder.yaml explains the image settings from here on
val_size: ${data.train_size}
augment: none
mixup: 0.0
cutmix: 0.0
val_transform: null # a transform of each validation image, by its _target_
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
  val_transform: ${data.val_transform}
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
  val_transform: ${data.val_transform}
