# @package _global_
# DeiT-B by its published recipe (Touvron et al., 2021), for GPUs. Set data.root to ImageNet's folder.
# The published script also sets a colour jitter, which timm ignores beside RandAugment. Its reported accuracy is that of
# the plain weights, which are logged as val_raw/accuracy.
defaults:
  - override /model: timm
  - override /data: image_folder

model: {name: deit_base_patch16_224, pretrained: false, drop_path_rate: 0.1}
data:
  crop_fraction: 0.875
  interpolation: bicubic
  augment:
    scale: [0.08, 1.0]
    hflip: 0.5
    auto_augment: rand-m9-mstd0.5-inc1
    re_prob: 0.25
    re_mode: pixel
  mixup: 0.8
  cutmix: 1.0
loader: {sampler: repeated, repeats: 3}
task: {label_smoothing: 0.1}
optimizer: {lr: 1.0e-3, weight_decay: 0.05} # 5e-4 for each 512 images of the batch
scheduler:
  _target_: timm.scheduler.CosineLRScheduler
  t_initial: auto
  lr_min: 1.0e-5
  warmup_t: 5
  warmup_lr_init: 1.0e-6
trainer: {batch_size: 1024, max_epochs: 300, use_no_weight_decay: true, ema_decay: 0.99996}
