"""Two small convolutional image generators: a GAN, and the denoiser of a diffusion model."""

import math

import torch
from torch import Tensor, nn

from .errors import UnknownName


class GAN(nn.Module):
    """A `generator` from noise to images between -1 and 1, and a `discriminator` from images to one logit each.

    Args:
        in_channels: The number of channels of an image.
        image_size: The height and width of an image. It must be a multiple of 4.
        width: The number of channels at half the image's resolution.
        latent_size: The length of the generator's input.

    Raises:
        UnknownName: `image_size` is not a multiple of 4.
    """

    def __init__(self, in_channels: int, image_size: int, width: int = 32, latent_size: int = 32) -> None:
        super().__init__()
        if image_size % 4:
            raise UnknownName(f"the GAN needs an image size that 4 divides, not {image_size}", "", [])
        self.latent_size, side = latent_size, image_size // 4
        self.generator = nn.Sequential()
        self.generator.append(nn.Linear(latent_size, 2 * width * side**2)).append(nn.Unflatten(1, (-1, side, side)))
        for inputs, outputs in ((2 * width, width), (width, in_channels)):
            self.generator.extend([nn.GroupNorm(1, inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)])
        self.generator.append(nn.Tanh())
        self.discriminator = nn.Sequential()
        for inputs, outputs in ((in_channels, width), (width, 2 * width)):
            self.discriminator.extend([nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2)])
        self.discriminator.extend([nn.Flatten(), nn.Linear(2 * width * side**2, 1)])

    def forward(self, noise: Tensor) -> Tensor:
        """Return the images that the generator makes of `noise`."""
        return self.generator(noise)


class TimedBlock(nn.Module):
    """A residual block over `width` channels that is conditioned on the diffusion time.

    Its `dilation` widens the receptive field.
    """

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm, self.time = nn.GroupNorm(1, width), nn.Linear(width, width)
        self.first = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
        self.second = nn.Conv2d(width, width, 1)

    def forward(self, features: Tensor, time: Tensor) -> Tensor:
        """Return new `features`, given the embedding of each image's `time`."""
        hidden = self.first(self.norm(features)) + self.time(time)[..., None, None]
        return features + self.second(nn.functional.silu(hidden))


class Denoiser(nn.Module):
    """A stack of `TimedBlock`s that maps noisy images and their diffusion times to an output of the images' shape.

    Args:
        in_channels: The number of channels of an image.
        image_size: The height and width of an image.
        width: The number of channels of each block.
        layers: The number of blocks.
    """

    def __init__(self, in_channels: int, image_size: int, width: int = 32, layers: int = 4) -> None:
        super().__init__()
        self.image_shape = in_channels, image_size, image_size
        self.stem, self.time = nn.Conv2d(in_channels, width, 3, padding=1), nn.Linear(16, width)
        self.blocks = nn.ModuleList(TimedBlock(width, 2 ** (layer % 2)) for layer in range(layers))
        self.head = nn.Conv2d(width, in_channels, 3, padding=1)

    def forward(self, images: Tensor, times: Tensor) -> Tensor:
        """Return the prediction for `images`, whose `times` lie between 0 and 1."""
        angles = times[:, None] * torch.arange(1, 17, device=times.device) * math.pi
        features, time = self.stem(images), nn.functional.silu(self.time(angles.cos()))
        for block in self.blocks:
            features = block(features, time)
        return self.head(features)
