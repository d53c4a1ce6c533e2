"""`task=gan` and `task=diffusion`: the usual losses of two kinds of image generators.

Both tasks ignore a batch's labels. Validation reports the Fréchet distance between the pixels of the real and of the
generated images. Unlike the FID, this distance needs no pretrained network, and it suits tiny images. For photos,
compute the FID in a callback.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.config.parse import setting_value
from harness.distributed.world import world_if_any

_SIDE = 8  # For the Fréchet distance, images are average-pooled to this height and width.


class ImageGenerator:
    """The validation that both tasks share. A subclass makes images with `sample`."""

    monitor = "val/frechet_distance"
    higher_is_better = {"frechet_distance": False}

    def sample(self, model: Any, count: int) -> Tensor:
        """Return `count` images that `model` generates from new noise. Raises unless a subclass defines it."""
        raise NotImplementedError

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Return the sums from which `summarize` computes the mean and the covariance of the pixels.

        There are sums for the real images of `batch`, and for the same number of images that `model` generates.
        """
        images = _images(batch)
        sums: dict[str, Tensor] = {}
        for name, pixels in (("real", images), ("generated", self.sample(model, len(images)))):
            rows = functional.adaptive_avg_pool2d(pixels.float(), _SIDE).flatten(1).double()
            sums |= {name: rows.sum(0), f"{name}_products": rows.T @ rows}
        return sums

    def summarize(self, totals: Mapping[str, Tensor], count: float) -> dict[str, Tensor]:
        """Return the squared Fréchet distance between the two Gaussians that fit the real and the generated images."""
        means = {name: totals[name] / count for name in ("real", "generated")}
        real, generated = (totals[f"{name}_products"] / count - mean.outer(mean) for name, mean in means.items())
        if not generated.isfinite().all():
            return {"frechet_distance": torch.tensor(math.nan)}
        shared = torch.linalg.eigvals(real @ generated).real.clamp(min=0).sqrt().sum()
        distance_of_means = (means["real"] - means["generated"]).square().sum()
        return {"frechet_distance": distance_of_means + (real + generated).trace() - 2 * shared}


class Adversarial(ImageGenerator):
    """The non-saturating GAN loss, for a model with a `generator`, a `discriminator` and a `latent_size`."""

    phases = {"discriminator": "discriminator", "generator": "generator"}

    def loss(self, model: Any, batch: Any, phase: str) -> Tensor:
        """Return the mean loss of `model` on `batch`: the discriminator's or the generator's, as `phase` says."""
        images = _images(batch)
        judged = model.discriminator(self.sample(model, len(images))).float()
        if phase == "generator":
            return functional.softplus(-judged).mean()
        return functional.softplus(judged).mean() + functional.softplus(-model.discriminator(images).float()).mean()

    def sample(self, model: Any, count: int) -> Tensor:
        """Return `count` images that `model` generates from new noise."""
        return model.generator(torch.randn(count, model.latent_size, device=_device_of(model)))


class Diffusion(ImageGenerator):
    """Denoising diffusion with a cosine schedule and v-prediction, for images between -1 and 1.

    The model takes noisy images and their times, which go from 0 for a clean image to 1 for pure noise. The model must
    also have an attribute `image_shape`. `sampling_steps` is the number of DDIM steps that generate an image.
    """

    def __init__(self, sampling_steps: int = 20) -> None:
        self.sampling_steps = setting_value(int, sampling_steps, "task.sampling_steps", least=1)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the mean squared error of the predicted velocity, at a random time for each image."""
        images = _images(batch)
        times, noise = torch.rand(len(images), device=images.device), torch.randn_like(images)
        signal, spread = _mixture(times)
        predicted = model(signal * images + spread * noise, times).float()
        return functional.mse_loss(predicted, signal * noise - spread * images)

    def sample(self, model: Any, count: int) -> Tensor:
        """Return `count` images that `model` generates from new noise."""
        images = torch.randn(count, *model.image_shape, device=_device_of(model))
        times = torch.linspace(1, 0, self.sampling_steps + 1, device=images.device)[:, None].expand(-1, count)
        for now, then in itertools.pairwise(times):
            (signal, spread), velocity = _mixture(now), model(images, now).float()
            clean, noise = (signal * images - spread * velocity).clamp(-1, 1), spread * images + signal * velocity
            signal, spread = _mixture(then)
            images = signal * clean + spread * noise
        return images


def _mixture(times: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factors of the image and of the noise at each of the `times`."""
    angles = times.view(-1, 1, 1, 1) * (math.pi / 2)
    return angles.cos(), angles.sin()


def _images(batch: Any) -> Tensor:
    return batch if isinstance(batch, Tensor) else batch[0]


def _device_of(model: nn.Module) -> torch.device:
    """Return the device that the model computes on. With CPU offload, that is not where its parameters are."""
    device, world = next(model.parameters()).device, world_if_any()
    return world.device if world and device.type == "cpu" else device
