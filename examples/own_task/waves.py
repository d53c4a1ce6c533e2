"""A model, a dataset and a task of your own, with no base class from the harness. In this folder, run:

harness train --config-dir conf +experiment=waves
"""

import torch
from torch import Tensor, nn


class Waves:
    """Noisy sine waves, each with its frequency."""

    def __init__(self, count: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.frequencies = 1 + 3 * torch.rand(count, generator=generator)
        clean = torch.sin(self.frequencies[:, None] * torch.linspace(0, 3, 32))
        self.waves = clean + 0.05 * torch.randn(count, 32, generator=generator)

    def __len__(self) -> int:
        return len(self.waves)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"wave": self.waves[index], "frequency": self.frequencies[index]}


def network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 1), nn.Flatten(0))


class Regression:
    monitor = "val/mae"

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        """The mean over the batch."""
        return nn.functional.mse_loss(model(batch["wave"]).float(), batch["frequency"])

    def evaluate(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sums over the batch, which the harness turns into exact means. `each/` values go to the predictions file."""
        guesses = model(batch["wave"]).float()
        errors = guesses - batch["frequency"]
        return {"loss": errors.square().sum(), "mae": errors.abs().sum(), "each/prediction": guesses}
