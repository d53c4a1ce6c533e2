"""Contrastive training with a learnt temperature, as in CLIP, on two views of the same points.

cd examples/own_task && harness train --config-dir conf +experiment=pairs
"""

import torch
import torch.nn.functional as F
from torch import nn

import harness


def views(count, seed):
    points = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    mixing = torch.randn(8, 12, generator=torch.Generator().manual_seed(99))
    return torch.utils.data.TensorDataset(points, (points @ mixing / 3).tanh())


class Towers(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.Linear(it, width), nn.GELU(), nn.Linear(width, 16)) for it in (8, 12))

    def forward(self, left, right):
        return F.normalize(self.left(left)), F.normalize(self.right(right))


class Contrastive(nn.Module):
    monitor = "val/recall"
    higher_is_better = {"recall": True}

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def loss(self, model, batch):
        left, right = map(harness.all_gather, model(*batch))
        logits, pairs = self.log_scale.exp() * left @ right.T, torch.arange(len(left), device=left.device)
        parts = {"left": F.cross_entropy(logits, pairs), "right": F.cross_entropy(logits.T, pairs)}
        return {"loss": (parts["left"] + parts["right"]) / 2, **parts}

    def evaluate(self, model, batch):
        return dict(zip(("each/left", "each/right"), model(*batch), strict=True))

    def summarize_samples(self, values):
        """How often a point's other view is the nearest among those of the whole set."""
        nearest = (values["left"] @ values["right"].T).argmax(1)
        return {"recall": (nearest == torch.arange(len(nearest))).float().mean()}
