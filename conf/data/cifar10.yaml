root: null # a folder with cifar-10-batches-py; null downloads it
train_size: 32
val_size: ${data.train_size}
augment: shift # none, flip, shift, crop, randaugment or trivial
mixup: 0.0 # the Beta parameter; 0 is off
cutmix: 0.0
train:
  _target_: harness.data.published.cifar10
  split: train
  root: ${data.root}
  size: ${data.train_size}
  augment: ${data.augment}
  mixup: ${data.mixup}
  cutmix: ${data.cutmix}
val:
  _target_: harness.data.published.cifar10
  split: val
  root: ${data.root}
  size: ${data.val_size}
