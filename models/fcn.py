"""A small fully convolutional network, which gives each pixel a class."""

from torch import Tensor, nn


class DilatedBlock(nn.Module):
    """A residual 3 x 3 convolution over `width` channels, whose `dilation` widens the receptive field."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
        self.norm = nn.GroupNorm(1, width)

    def forward(self, features: Tensor) -> Tensor:
        """Return new features of the same shape as `features`."""
        return features + self.norm(self.conv(features)).relu()


class FCN(nn.Module):
    """A stack of `DilatedBlock`s whose dilations cycle through 1, 2, 4 and 8.

    Args:
        num_classes: The number of logits for each pixel.
        in_channels: The number of channels of an image.
        width: The number of channels of each block.
        layers: The number of blocks.
    """

    def __init__(self, num_classes: int, in_channels: int = 3, width: int = 32, layers: int = 3) -> None:
        super().__init__()
        self.stem = nn.Conv2d(in_channels, width, 3, padding=1)
        self.blocks = nn.Sequential(*(DilatedBlock(width, 2 ** (layer % 4)) for layer in range(layers)))
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Return logits of shape (batch, classes, height, width) for `images`."""
        return self.head(self.blocks(self.stem(images).relu()))
