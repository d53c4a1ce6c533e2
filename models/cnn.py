"""Small convolutional classifiers for small images."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class ConvBlock(nn.Module):
    """Halves the resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.max_pool2d(self.norm(self.conv(images)), 2, ceil_mode=True).relu()


class CNN(nn.Module):
    """The features are pooled to `grid` x `grid`, so any resolution works."""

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
        return self.head(self.dropout(self.pool(self.blocks(images)).flatten(1)))


class MirroredCNN(nn.Module):
    """For classes that look the same in a mirror, and the most accuracy from a few minutes of CPU.

    It trains on images that it mirrors and shifts by a pixel at random, which for a whole batch costs far less than a
    dataset's augmentation. In eval mode it averages the logits of six such views of each image.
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
            # Pooling comes before the norm and the activation, as it leaves them a quarter of the work.
            layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.MaxPool2d(2, ceil_mode=True)]
            layers += [nn.BatchNorm2d(after), nn.GELU()]
        features = widths[-1] * math.ceil(image_size / 2 ** len(widths)) ** 2
        layers += [nn.Flatten(), nn.Linear(features, hidden, bias=False), nn.BatchNorm1d(hidden), nn.GELU()]
        self.body, self.head = nn.Sequential(*layers), nn.Linear(hidden, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        padded = nn.functional.pad(images, (1, 1, 1, 1), "replicate")
        if not self.training:
            views = itertools.product((padded, padded.flip(3)), range(3))
            return torch.stack([self._logits(view, shift, shift).float() for view, shift in views]).mean(0)
        is_mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        return self._logits(torch.where(is_mirrored, padded.flip(3), padded), *torch.randint(3, (2,)).tolist())

    def _logits(self, padded: Tensor, down: int, across: int) -> Tensor:
        images = padded[:, :, down : padded.shape[2] - 2 + down, across : padded.shape[3] - 2 + across]
        # A copy, since torch takes a single channel for the usual layout, in which pooling is several times slower.
        last = torch.empty_like(images, memory_format=torch.channels_last).copy_(images)
        return self.head(self.body(last))
