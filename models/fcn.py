"""A small fully convolutional network, which gives each pixel a class."""

from torch import Tensor, nn


class DilatedBlock(nn.Module):
    """Keeps the resolution, and widens the view."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
        self.norm = nn.GroupNorm(1, width)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.norm(self.conv(features)).relu()


class FCN(nn.Module):
    """Each block's dilation is twice the last one's, and starts again after 8."""

    def __init__(self, num_classes: int, in_channels: int = 3, width: int = 32, layers: int = 3) -> None:
        super().__init__()
        self.stem = nn.Conv2d(in_channels, width, 3, padding=1)
        self.blocks = nn.Sequential(*(DilatedBlock(width, 2 ** (layer % 4)) for layer in range(layers)))
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images).relu()))
