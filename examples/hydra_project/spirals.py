"""A model and a dataset that know nothing of the harness."""

import torch
from torch import nn


class MLP(nn.Sequential):
    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__(
            nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, num_classes)
        )


class Spirals(torch.utils.data.TensorDataset):
    """Points on three arms of a spiral, each with the number of its arm."""

    def __init__(self, length: int, seed: int) -> None:
        radius, arm = 0.2 + torch.rand(length, generator=torch.Generator().manual_seed(seed)), torch.arange(length) % 3
        angle = 4 * radius + 2 * torch.pi * arm / 3
        super().__init__(torch.stack([angle.cos(), angle.sin()], 1) * radius[:, None], arm)
