root: null # a folder with the idx files; null downloads them
train_size: 28
val_size: ${data.train_size}
augment: none # none, flip, shift, crop, randaugment or trivial
mixup: 0.0 # the Beta parameter; 0 is off
cutmix: 0.0
train:
  _target_: harness.data.published.fashion_mnist
  split: train
  root: ${data.root}
  size: ${data.train_size}
  augment: ${data.augment}
  mixup: ${data.mixup}
  cutmix: ${data.cutmix}
val:
  _target_: harness.data.published.fashion_mnist
  split: val
  root: ${data.root}
  size: ${data.val_size}
