"""A vision transformer that averages its patches. At another resolution, its positions are interpolated."""

import torch
from torch import Tensor, nn

from .transformer import stack


class ViT(nn.Module):
    def __init__(
        self,
        num_classes: int,
        image_size: int,
        patch_size: int,
        layers: int,
        width: int,
        heads: int,
        in_channels: int = 3,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        side = image_size // patch_size
        self.patches = nn.Conv2d(in_channels, width, patch_size, stride=patch_size)
        self.positions = nn.Parameter(torch.randn(1, width, side, side) * 0.2)
        self.blocks = stack(layers, width, heads, dropout, causal=False)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images)
        positions: Tensor = self.positions
        if positions.shape[2:] != x.shape[2:]:
            positions = nn.functional.interpolate(positions.float(), x.shape[2:], mode="bilinear").to(x.dtype)
        return self.head(self.norm(self.blocks((x + positions).flatten(2).transpose(1, 2))).mean(1))
