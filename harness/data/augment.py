"""Image preprocessing and augmentation presets, on torchvision's v2 transforms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from harness.errors import Refusal, suggest


def _fit(size: int) -> list[Any]:
    return [v2.Resize(size), v2.CenterCrop(size)]


def _random_crop(size: int) -> list[Any]:
    return [v2.RandomResizedCrop(size, scale=(0.35, 1.0)), v2.RandomHorizontalFlip()]


PRESETS: dict[str, Callable[[int], list[Any]]] = {
    "none": _fit,
    "flip": lambda size: [*_fit(size), v2.RandomHorizontalFlip()],
    "shift": lambda size: [*_fit(size), v2.RandomCrop(size, padding=max(1, size // 8)), v2.RandomHorizontalFlip()],
    "crop": _random_crop,
    "randaugment": lambda size: [*_random_crop(size), v2.RandAugment()],
    "trivial": lambda size: [*_random_crop(size), v2.TrivialAugmentWide()],
}


class Pipeline:
    """From an image, or its uint8 tensor, to a normalised square."""

    def __init__(self, size: int, preset: str, mean: Sequence[float], std: Sequence[float]) -> None:
        if preset not in PRESETS:
            raise Refusal(f"data.augment cannot be {preset!r}.", suggest(str(preset), PRESETS))
        if not isinstance(size, int) or size < 1:
            raise Refusal(f"data.train_size and data.val_size must be whole numbers of pixels, but one is {size!r}.")
        self.is_random = preset != "none"
        self._size, self._steps = size, PRESETS[preset](size)
        self._after_fit = self._steps[2:] if isinstance(self._steps[0], v2.Resize) else self._steps
        self._mean, self._std = (255 * torch.tensor(values).view(-1, 1, 1) for values in (mean, std))

    def __call__(self, image: Any) -> Tensor:
        fits = tuple(image.shape[-2:] if isinstance(image, Tensor) else image.size) == (self._size, self._size)
        for step in self._after_fit if fits else self._steps:
            image = step(image)
        pixels = image if isinstance(image, Tensor) else v2.functional.pil_to_tensor(image)
        return (pixels - self._mean) / self._std


def mixed(dataset: Any, mixup: float, cutmix: float) -> Any:
    """The dataset with mixup and cutmix, if either is on."""
    if mixup < 0 or cutmix < 0:
        raise Refusal("data.mixup and data.cutmix are Beta parameters, and cannot be negative.", "0 turns one off.")
    return _Mixed(dataset, mixup, cutmix) if mixup or cutmix else dataset


class _Mixed(Dataset):
    """Each sample picks its own partner. Mixing inside a rank's batch would make the result depend on the split."""

    def __init__(self, dataset: Any, mixup: float, cutmix: float) -> None:
        self._dataset, self.classes, self.notes = dataset, dataset.classes, getattr(dataset, "notes", [])
        self.targets = dataset.targets  # before mixing, which leaves the classes as frequent as they were
        kinds = ((v2.MixUp, mixup), (v2.CutMix, cutmix))
        self._mix = v2.RandomChoice(
            [kind(alpha=float(alpha), num_classes=len(self.classes)) for kind, alpha in kinds if alpha]
        )

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pair = [self._dataset[index], self._dataset[int(torch.randint(len(self), ()))]]
        images, labels = self._mix(torch.stack([image for image, _ in pair]), torch.tensor([y for _, y in pair]))
        return images[0], labels[0]
