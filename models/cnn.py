"""Small convolutional classifiers for small images."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class ConvBlock(nn.Module):
    """A convolution from `in_channels` to `out_channels`, then BatchNorm, 2 x 2 max pooling and ReLU."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, images: Tensor) -> Tensor:
        """Return the features of `images`, at half their resolution."""
        return nn.functional.max_pool2d(self.norm(self.conv(images)), 2, ceil_mode=True).relu()


class CNN(nn.Module):
    """A stack of `ConvBlock`s with a linear head, for images of any resolution.

    Args:
        num_classes: The number of logits.
        in_channels: The number of channels of an image.
        widths: The number of output channels of each block.
        grid: The features are average-pooled to `grid` x `grid` before the head.
        dropout: The dropout probability before the head.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 3,
        widths: Sequence[int] = (32, 64, 128),
        grid: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*map(ConvBlock, (in_channels, *widths), widths))
        self.pool = nn.AdaptiveAvgPool2d(grid)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(widths[-1] * grid * grid, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits for a batch of `images`."""
        return self.head(self.dropout(self.pool(self.blocks(images)).flatten(1)))


class MirroredCNN(nn.Module):
    """A CNN with built-in augmentation, for classes that look the same in a mirror.

    The model is designed for the best accuracy from a few minutes of CPU time. In training it mirrors the images at
    random, and shifts them by up to a pixel. Augmenting a whole batch in the model costs far less than augmenting each
    sample in the dataset. In eval mode the model averages the logits of six mirrored and shifted views of each image.

    Args:
        num_classes: The number of logits.
        image_size: The height and width of an image.
        in_channels: The number of channels of an image.
        widths: The number of output channels of each convolution.
        hidden: The width of the linear layer before the head.
    """

    def __init__(
        self,
        num_classes: int,
        image_size: int,
        in_channels: int = 3,
        widths: Sequence[int] = (32, 64, 128),
        hidden: int = 128,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise((in_channels, *widths)):
            # Pool first, so that the norm and the activation have only a quarter of the pixels to process.
            layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.MaxPool2d(2, ceil_mode=True)]
            layers += [nn.BatchNorm2d(after), nn.GELU()]
        features = widths[-1] * math.ceil(image_size / 2 ** len(widths)) ** 2
        layers += [nn.Flatten(), nn.Linear(features, hidden, bias=False), nn.BatchNorm1d(hidden), nn.GELU()]
        self.body, self.head = nn.Sequential(*layers), nn.Linear(hidden, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits for `images`: those of one random view in training, and otherwise the mean of six views."""
        padded = nn.functional.pad(images, (1, 1, 1, 1), "replicate")
        if not self.training:
            views = itertools.product((padded, padded.flip(3)), range(3))
            return torch.stack([self._logits(view, shift, shift).float() for view, shift in views]).mean(0)
        is_mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        return self._logits(torch.where(is_mirrored, padded.flip(3), padded), *torch.randint(3, (2,)).tolist())

    def _logits(self, padded: Tensor, down: int, across: int) -> Tensor:
        """Return the logits of the crop of `padded` that starts `down` rows and `across` columns from its corner."""
        images = padded[:, :, down : padded.shape[2] - 2 + down, across : padded.shape[3] - 2 + across]
        # Force channels-last strides with a copy. `contiguous` would leave a one-channel image in the default layout,
        # in which pooling is several times slower.
        channels_last = torch.empty_like(images, memory_format=torch.channels_last).copy_(images)
        return self.head(self.body(channels_last))
