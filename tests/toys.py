"""Tiny models and datasets with every awkward feature, written as a user would write them."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 13)
        self.down = nn.Linear(13, width)
        self.gate = nn.Parameter(torch.tensor(0.7))
        self.shift = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x + self.gate * self.down(self.up(self.norm(x)).tanh()) * (1 + self.shift)


class Lm(nn.Module):
    """Tied weights, 0-d and one-element parameters, an unused layer, a computed buffer, and odd sizes."""

    def __init__(self, width=7, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.unused = nn.Linear(3, 5)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("wave", torch.arange(width).float().sin(), persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens) + self.wave
        for block in self.blocks:
            x = self.dropout(block(x))
        return self.head(x) * self.temperature


class Tokens(Dataset):
    """Samples with unequal numbers of targets, some with none."""

    def __init__(self, length=23, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.randint(11, (length, 6), generator=generator)
        self.labels = (self.inputs * 3 + 1) % 11
        self.labels[torch.arange(6) >= torch.randint(7, (length, 1), generator=generator)] = -100

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


class ConvBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, 5, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(5)

    def forward(self, x):
        return self.norm(self.conv(x)).relu()


class Cnn(nn.Module):
    def __init__(self, num_classes=3, dropout=0.0):
        super().__init__()
        self.blocks = nn.Sequential(ConvBlock(1), ConvBlock(5))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(5, num_classes)

    def forward(self, x):
        return self.head(self.dropout(self.blocks(x).mean((2, 3))))


class Images(Dataset):
    """With `noise`, augmented from all three global generators."""

    classes = ["dark", "grey", "light"]

    def __init__(self, length=23, size=6, seed=0, noise=0.0):
        self.targets = [index % 3 for index in range(length)]
        self.images = torch.randn(length, 1, size, size, generator=torch.Generator().manual_seed(seed))
        self.images += torch.tensor(self.targets).view(-1, 1, 1, 1) * 0.5
        self.noise = noise

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        jitter = torch.randn(()) + random.random() + np.random.rand() if self.noise else 0
        return self.images[index] + self.noise * jitter, self.targets[index]


class Recorded(Tokens):
    """Appends each index that is read to a file."""

    def __init__(self, file, length=23):
        super().__init__(length)
        self.file = file

    def __getitem__(self, index):
        with open(self.file, "a") as file:
            file.write(f"{index}\n")
        return super().__getitem__(index)


class Stream(IterableDataset):
    """`Tokens` as a stream. With `counts`, each rank gives its own, uneven, part."""

    def __init__(self, length=23, seed=0, counts=None):
        self.tokens, self.counts = Tokens(length, seed), counts

    def __iter__(self):
        indices = range(len(self.tokens))
        if self.counts:
            rank = torch.distributed.get_rank()
            indices = indices[sum(self.counts[:rank]) : sum(self.counts[: rank + 1])]
        return (self.tokens[index] for index in indices)


def misbehave(how):
    if how == "raise":
        raise ValueError("the planted fault")
    if how == "hang":
        time.sleep(1000)
    elif how == "memory":
        torch.empty(2**60, dtype=torch.uint8)
    elif how == "exit":
        os._exit(7)
    elif how == "wait":  # for the test to act
        Path("waiting").touch()
        while not Path("go").exists():
            time.sleep(0.01)
        time.sleep(0.6)  # two heartbeats, which carry a stop to every rank
    else:
        os.kill(os.getpid(), how if isinstance(how, int) else getattr(signal, how))


class Faulty(Lm):
    """Misbehaves on one rank at its `at`-th training forward; with `once`, only the first time in this folder."""

    def __init__(self, how, at=3, rank=1, once=False, dropout=0.0):
        super().__init__(dropout=dropout)
        self.how, self.at, self.rank, self.once, self.calls = how, at, rank, once, 0

    def forward(self, tokens):
        self.calls += self.training
        due = self.training and self.calls == self.at and torch.distributed.get_rank() == self.rank
        if due and not (self.once and Path("happened").exists()):
            Path("happened").touch()
            misbehave(self.how)
        return super().forward(tokens)


class FaultyTokens(Tokens):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def __getitem__(self, index):
        if index == 13:
            misbehave(self.how)
        return super().__getitem__(index)
