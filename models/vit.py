"""A vision transformer that classifies the mean of its patches' features."""

import torch
from torch import Tensor, nn

from .transformer import TP_PLAN, stack


class ViT(nn.Module):
    """A vision transformer with learned position embeddings.

    Args:
        num_classes: The number of logits.
        image_size: The usual height and width of an image. For other sizes, the position embeddings are interpolated.
        patch_size: The height and width of a patch.
        layers: The number of transformer blocks.
        width: The size of a patch's features.
        heads: The number of attention heads.
        in_channels: The number of channels of an image.
        dropout: The dropout probability inside the blocks.
    """

    tp_plan = TP_PLAN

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
        """Return the logits for a batch of `images`."""
        x = self.patches(images)
        positions: Tensor = self.positions
        if positions.shape[2:] != x.shape[2:]:
            positions = nn.functional.interpolate(positions.float(), x.shape[2:], mode="bilinear").to(x.dtype)
        return self.head(self.norm(self.blocks((x + positions).flatten(2).transpose(1, 2))).mean(1))
