_target_: harness.models.generative.GAN
in_channels: auto
image_size: auto
width: 32
latent_size: 32
