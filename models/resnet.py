"""A ResNet (He et al., 2015) with a 3 x 3 stem, for small images. For large ones, use `model=torchvision`."""

from collections.abc import Sequence

from torch import Tensor, nn


def _conv_norm(in_channels: int, out_channels: int, size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions from `in_channels` to `out_channels`, the first with `stride`, and a shortcut."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.first = _conv_norm(in_channels, out_channels, 3, stride)
        self.second = _conv_norm(out_channels, out_channels, 3)
        keeps_shape = stride == 1 and in_channels == out_channels
        self.shortcut = nn.Identity() if keeps_shape else _conv_norm(in_channels, out_channels, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        """Return the block's output for `images`, which are the feature maps of the previous layer."""
        return (self.second(self.first(images).relu()) + self.shortcut(images)).relu()


class ResNet(nn.Module):
    """Stages of residual blocks. Each stage after the first doubles the channels and halves the resolution.

    Args:
        num_classes: The number of logits.
        in_channels: The number of channels of an image.
        depths: The number of blocks in each stage.
        width: The number of channels of the first stage.
    """

    def __init__(self, num_classes: int, in_channels: int = 3, depths: Sequence[int] = (2, 2, 2, 2), width: int = 64):
        super().__init__()
        self.stem = _conv_norm(in_channels, width, 3)
        self.blocks = nn.Sequential()
        channels = width
        for stage, depth in enumerate(depths):
            for index in range(depth):
                self.blocks.append(ResidualBlock(channels, width << stage, stride=2 if stage and not index else 1))
                channels = width << stage
        self.head = nn.Linear(channels, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits for a batch of `images`."""
        return self.head(self.blocks(self.stem(images).relu()).mean((2, 3)))
