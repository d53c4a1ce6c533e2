"""The model, the data and the loss that before.py and after.py share. Nothing here knows about sharding."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

BATCH_SIZE, STEPS, LR, CLIP, INIT_SCALE = 32, 20, 0.1, 1.0, 1024.0


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(4, width), nn.Linear(width, 2)
        self.blocks = nn.Sequential(Block(width), Block(width))
        generator = torch.Generator().manual_seed(0)  # so that both scripts start from the same weights
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.2, generator=generator)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)))


def points(count: int, seed: int) -> TensorDataset:
    """On which side of a plane does a point lie?"""
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs.sum(1) > 0).long())


def loss_of(model: nn.Module, batch: list[Tensor]) -> Tensor:
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs).float(), labels, label_smoothing=0.1)
