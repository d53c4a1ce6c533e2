_target_: harness.models.generative.Denoiser
in_channels: auto
image_size: auto
width: 32
layers: 4
