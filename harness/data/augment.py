"""Image preprocessing and augmentation presets, on torchvision's v2 transforms."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from harness.errors import Refusal, suggest

_RESIZERS = ("torch", "pillow")


class Geometry(NamedTuple):
    """How an image becomes a square: resized so that `size` is `crop_fraction` of its shorter side, and cut out.

    With `squash`, both sides are resized to that length.
    """

    size: int
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    squash: bool = False

    @property
    def resized(self) -> int:
        """The side before the cut."""
        return int(self.size / self.crop_fraction + 1e-6)

    def fit(self) -> list[Any]:
        """The steps for the centre."""
        side, mode = [self.resized] * (2 if self.squash else 1), v2.InterpolationMode(self.interpolation)
        return [v2.Resize(side, mode), v2.CenterCrop(self.size)]

    def random_crop(self) -> list[Any]:
        """The steps for a random part, perhaps flipped."""
        mode = v2.InterpolationMode(self.interpolation)
        return [v2.RandomResizedCrop(self.size, scale=(0.35, 1.0), interpolation=mode), v2.RandomHorizontalFlip()]


PRESETS: dict[str, Callable[[Geometry], list[Any]]] = {
    "none": Geometry.fit,
    "flip": lambda it: [*it.fit(), v2.RandomHorizontalFlip()],
    "shift": lambda it: [*it.fit(), v2.RandomCrop(it.size, padding=max(1, it.size // 8)), v2.RandomHorizontalFlip()],
    "crop": Geometry.random_crop,
    "randaugment": lambda it: [*it.random_crop(), v2.RandAugment()],
    "trivial": lambda it: [*it.random_crop(), v2.TrivialAugmentWide()],
}


class _CropThenResizeWithTorch(v2.RandomResizedCrop):
    """Gives a tensor. torch resizes with vector instructions, in a third of Pillow's time, and rounds differently."""

    def transform(self, image: Any, params: dict[str, Any]) -> Tensor:
        part = v2.functional.pil_to_tensor(v2.functional.crop(image, **params))
        return v2.functional.resize(part, self.size, self.interpolation)


class Pipeline:
    """From an image, or its uint8 tensor, to a normalised square. `resize_with` is for random crops of the former."""

    def __init__(
        self,
        size: int,
        preset: str,
        mean: Sequence[float],
        std: Sequence[float],
        resize_with: str | None = "pillow",
        **resizing: Any,
    ) -> None:
        if resize_with not in (None, *_RESIZERS):
            raise Refusal(f"resize_with is {resize_with!r}.", suggest(str(resize_with), _RESIZERS))
        if preset not in PRESETS:
            raise Refusal(f"data.augment cannot be {preset!r}.", suggest(str(preset), PRESETS))
        if not isinstance(size, int) or size < 1:
            raise Refusal(f"data.train_size and data.val_size must be whole numbers of pixels, but one is {size!r}.")
        geometry = Geometry(size, **{key: it for key, it in resizing.items() if it is not None})
        if not (isinstance(geometry.crop_fraction, int | float) and 0 < geometry.crop_fraction <= 1.25):
            raise Refusal(
                f"data.crop_fraction is {geometry.crop_fraction!r}.", "Use a share of the side, such as 0.875."
            )
        if geometry.interpolation not in (modes := [it.value for it in v2.InterpolationMode]):
            raise Refusal(
                f"data.interpolation is {geometry.interpolation!r}.", suggest(str(geometry.interpolation), modes)
            )
        self.is_random = preset != "none"
        self.settings = geometry._asdict() | {"mean": list(mean), "std": list(std)}
        self._size, self._steps = size, PRESETS[preset](geometry)
        is_fast = resize_with != "pillow" and geometry.interpolation in ("bilinear", "bicubic")
        if is_fast and isinstance(crop := self._steps[0], v2.RandomResizedCrop):
            self._steps[0] = _CropThenResizeWithTorch(size, crop.scale, interpolation=crop.interpolation)
            self._steps[2:2] = [v2.ToPILImage()] if self._steps[2:] else []  # on which the other steps are faster
        is_idle = isinstance(self._steps[0], v2.Resize) and geometry.resized == size  # on an image that fits
        self._after_fit = self._steps[2:] if is_idle else self._steps
        self._mean, self._std = (255 * torch.tensor(values).float().view(-1, 1, 1) for values in (mean, std))

    def __call__(self, image: Any) -> Tensor:
        fits = tuple(image.shape[-2:] if isinstance(image, Tensor) else image.size) == (self._size, self._size)
        for step in self._after_fit if fits else self._steps:
            image = step(image)
        pixels = image if isinstance(image, Tensor) else v2.functional.pil_to_tensor(image)
        # Channels first before any arithmetic: over three interleaved channels, it cannot use vector instructions.
        return (
            pixels.to(torch.float32, copy=True, memory_format=torch.contiguous_format).sub_(self._mean).div_(self._std)
        )


def mixed(dataset: Any, mixup: float, cutmix: float) -> Any:
    """The dataset with mixup and cutmix, if either is on."""
    if mixup < 0 or cutmix < 0:
        raise Refusal("data.mixup and data.cutmix are Beta parameters, and cannot be negative.", "0 turns one off.")
    return _Mixed(dataset, mixup, cutmix) if mixup or cutmix else dataset


class _Mixed(Dataset):
    """Each sample picks its own partner. Mixing inside a rank's batch would make the result depend on the split."""

    def __init__(self, dataset: Any, mixup: float, cutmix: float) -> None:
        self._dataset, self.classes, self.notes = dataset, dataset.classes, getattr(dataset, "notes", [])
        self.preparation = getattr(dataset, "preparation", {})
        self.targets = dataset.targets  # before mixing, which leaves the classes as frequent as they were
        kinds = ((v2.MixUp, mixup), (v2.CutMix, cutmix))
        self._mix = v2.RandomChoice(
            [kind(alpha=float(alpha), num_classes=len(self.classes)) for kind, alpha in kinds if alpha]
        )

    def __len__(self) -> int:
        return len(self._dataset)

    @property
    def fingerprint(self) -> str | None:
        return getattr(self._dataset, "fingerprint", None)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pair = [self._dataset[index], self._dataset[int(torch.randint(len(self), ()))]]
        images, labels = self._mix(torch.stack([image for image, _ in pair]), torch.tensor([y for _, y in pair]))
        return images[0], labels[0]
