root: null # a folder that contains cifar-10-batches-py; null downloads the data
train_size: 32
val_size: ${data.train_size}
augment: shift # none, flip, shift, crop, randaugment or trivial; or settings, such as data.augment.re_prob=0.25
mixup: 0.0 # the parameter of mixup's Beta distribution; 0 turns mixup off
cutmix: 0.0
transform: null # a transform of each training image, by its _target_
val_transform: null # a transform of each validation image, by its _target_
train:
  _target_: harness.data.published.cifar10
  split: train
  root: ${data.root}
  size: ${data.train_size}
  augment: ${data.augment}
  mixup: ${data.mixup}
  cutmix: ${data.cutmix}
  transform: ${data.transform}
  val_transform: ${data.val_transform}
val:
  _target_: harness.data.published.cifar10
  split: val
  root: ${data.root}
  size: ${data.val_size}
  val_transform: ${data.val_transform}
