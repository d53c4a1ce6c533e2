"""A small convolutional classifier for small images."""

from collections.abc import Sequence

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
