"""Keep your own loop, on any engine: python examples/own_loop.py (or under torchrun or srun).

Run it again and it finds its checkpoint in outputs/own_loop.
"""

from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

import harness


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2))


def points(count: int, seed: int) -> TensorDataset:
    """Is a point inside the unit circle?"""
    inputs = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs.norm(dim=1) < 1).long())


def train() -> float:
    trainer = harness.Trainer(
        build_model,
        task="classification",
        optimizer=partial(torch.optim.AdamW, lr=1e-2),
        engine="fairscale",
        trainer={"batch_size": 64, "clip_norm": 1.0},
        save_on_stop="outputs/own_loop",
    )
    trainer.load("outputs/own_loop", missing_ok=True)
    batches = trainer.batches(points(2000, seed=0))
    while trainer.steps < 100:
        stats = trainer.step(next(batches))
        if trainer.steps % 50 == 0:
            trainer.save("outputs/own_loop")  # on every rank
            if trainer.rank == 0:
                print(f"step {trainer.steps}: loss {stats.loss:.3f}")
    return trainer.validate(points(500, seed=1))["val/accuracy"]


if __name__ == "__main__":  # the ranks import this file
    print("accuracy", harness.launch(train, nproc=2, device="cpu")[0])
