# @package _global_
# ResNet-50 by the recipe of torchvision's IMAGENET1K_V2 weights, for GPUs. Set data.root to ImageNet's folder.
defaults:
  - override /model: torchvision
  - override /data: image_folder
  - override /optimizer: sgd
  - override /scheduler: cosine

model: {name: resnet50}
data:
  train_size: 176
  val_size: 224
  crop_fraction: 0.9655172413793104 # 224 of 232 pixels
  augment:
    scale: [0.08, 1.0]
    interpolation: bilinear
    hflip: 0.5
    auto_augment: trivial
    re_prob: 0.1
    re_mode: const
  mixup: 0.2
  cutmix: 1.0
loader: {sampler: repeated, repeats: 4}
task: {label_smoothing: 0.1}
optimizer: {lr: 0.5, momentum: 0.9, weight_decay: 2.0e-5}
param_groups:
  - {match: fc.bias, weight_decay: 2.0e-5} # The recipe exempts only the norm layers from weight decay.
scheduler: {warmup_ratio: 0.008333333333333333} # 5 of the 600 epochs
trainer:
  batch_size: 1024
  max_epochs: 600
  channels_last: true
  # torchvision moves its average every 32 steps, by 2e-5 x 1024 x 32 / 600. This is the same rate for every step.
  ema_decay: 0.9999658
