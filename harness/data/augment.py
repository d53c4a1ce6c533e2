"""Preprocessing and augmentation of images with torchvision's v2 transforms: `data.augment` and `data.transform`."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from harness import seeding
from harness.config import augment as augment_config
from harness.config import targets
from harness.config.augment import AugmentConfig
from harness.data.formats.image_files import FULL_SIZE
from harness.data.mixup import Mixup
from harness.errors import BlockingNote, Refusal, first_line, suggest

_RESIZERS = ("torch", "pillow")
_POLICIES = {"randaugment": v2.RandAugment, "trivial": v2.TrivialAugmentWide, "augmix": v2.AugMix}


class _TorchResizedCrop(v2.RandomResizedCrop):
    """Crops a Pillow image, and resizes the crop as a tensor.

    torch resizes with vector instructions, in a third of Pillow's time, but rounds slightly differently.
    """

    def transform(self, image: Any, params: dict[str, Any]) -> Tensor:
        crop = v2.functional.pil_to_tensor(v2.functional.crop(image, **params))
        return v2.functional.resize(crop, self.size, self.interpolation)


class _OnOneImage:
    """Applies one of the v2 `transforms`, chosen at random, to a single image.

    A v2 transform's own `forward` searches any nested input for images, which takes longer than a flip. This class
    draws the same random numbers, and skips that search.
    """

    def __init__(self, *transforms: v2.Transform) -> None:
        self._transforms = transforms

    def __call__(self, image: Any) -> Any:
        transform = random.choice(self._transforms) if len(self._transforms) > 1 else self._transforms[0]
        if hasattr(transform, "p") and torch.rand(1) >= transform.p:
            return image
        return transform.transform(image, transform.make_params([image]))


class Pipeline:
    """Turns a Pillow image, or a uint8 tensor, into a normalised square float tensor.

    Args:
        size: The side of the square, in pixels.
        augment: The value of `data.augment`.
        mean: Each channel's mean, on a scale of 0 to 1.
        std: Each channel's standard deviation, on the same scale.
        resize_with: The library that resizes random crops: "torch" or "pillow". None chooses torch if torch supports
            the interpolation. "torch" works only on Pillow images. So pass "pillow" if the images are tensors: it
            selects torchvision's own `RandomResizedCrop`, which takes both kinds.
        crop_fraction: The share of the resized image's shorter side that the centre crop keeps.
        interpolation: The value of a torchvision `InterpolationMode`, such as "bicubic".
        squash: Whether both sides are resized to one length before the centre crop, which changes the aspect ratio.
        transform: The user's transform of training images, in any form that `as_transform` takes. It runs before all
            other steps. If it returns anything but a Pillow image or a uint8 tensor, its result is the finished sample,
            and the other steps are skipped.
        val_transform: The user's transform of all other images. The same rules apply.
        is_training: Whether the images are for training.

    Attributes:
        size: The present side of the square, which `set_epoch` may change.
        settings: The size, resizing and normalisation, as checkpoints record them. This is None if the user's transform
            makes the finished sample.
        notes: Messages for the user.

    Raises:
        Refusal: A setting is invalid.
    """

    def __init__(
        self,
        size: int,
        augment: Any,
        mean: Sequence[float],
        std: Sequence[float],
        resize_with: str | None = "pillow",
        crop_fraction: float = 1.0,
        interpolation: str = "bilinear",
        squash: bool = False,
        transform: Any = None,
        val_transform: Any = None,
        is_training: bool = False,
    ) -> None:
        if resize_with not in (None, *_RESIZERS):
            raise Refusal(f"resize_with is {resize_with!r}.", suggest(str(resize_with), _RESIZERS))
        self.augment = config = augment_config.read(augment)
        require_size(size)
        if not (isinstance(crop_fraction, int | float) and 0 < crop_fraction <= 1.25):
            raise Refusal(f"data.crop_fraction is {crop_fraction!r}.", "Use a share of the side, such as 0.875.")
        modes = [mode.value for mode in v2.InterpolationMode]
        if interpolation not in modes:
            raise Refusal(f"data.interpolation is {interpolation!r}.", suggest(str(interpolation), modes))
        self._interpolation = config.interpolation or interpolation
        torch_can = config.has_crop and self._interpolation in ("bilinear", "bicubic", "random")
        if resize_with == "torch" and not torch_can:
            cause = "resize_with=torch is for random crops with bilinear or bicubic interpolation"
            raise Refusal(f"{cause}, and this data has none.", "Leave it out, or set data.augment=crop.")
        self._torch_resizes = torch_can and resize_with != "pillow"
        self._given_size, self._crop_fraction, self._squash, self._fill = size, crop_fraction, squash, mean
        self._mean, self._std = (255 * torch.tensor(values).float().view(-1, 1, 1) for values in (mean, std))
        self._erasing = _OnOneImage(erasing(config)) if config.re_prob else None
        self._resize_to(size)

        key = "data.transform" if is_training else "data.val_transform"
        self._transform = as_transform(transform if is_training else val_transform, key)
        self.is_random = config != AugmentConfig() or self._transform is not None
        resizing = {"size": size, "crop_fraction": crop_fraction, "interpolation": interpolation, "squash": squash}
        self.settings: dict[str, Any] | None = resizing | {"mean": list(mean), "std": list(std)}
        self.notes: list[str] = []
        if self._transform and not _is_raw(self._try_transform(128, key)):
            self.settings = None
            if config != AugmentConfig():
                raise Refusal(
                    f"{key} makes finished samples, so data.augment would have no effect.", "Set only one of them."
                )
            if is_training and val_transform is None:
                self._compare_normalisation()

    @property
    def min_side(self) -> int:
        """The least side, in pixels, to which a large JPEG may be reduced while it is decoded.

        At this size, even the smallest random crop has enough pixels to fill the square. The user's transform gets the
        image at its full size, since that transform may measure in pixels.
        """
        if self._transform:
            return FULL_SIZE
        smallest = self.augment.crop_ranges[0][0] if self.augment.has_crop else 1
        return int(self.size * max(2, smallest**-0.5))

    def set_epoch(self, epoch: int) -> None:
        """Switch to the image size that `data.augment.sizes` gives for `epoch`."""
        self._resize_to(self.augment.size_in(epoch, self._given_size))

    def __call__(self, image: Any) -> Any:
        if self._transform:
            if not _is_raw(image := self._transform(_as_pillow(image))):
                return image.as_subclass(Tensor) if isinstance(image, Tensor) else image
            image = _as_pillow(image)
        shape = tuple(image.shape[-2:]) if isinstance(image, Tensor) else image.size
        for transform in self._transforms_at_final_size if shape == (self.size, self.size) else self._transforms:
            image = transform(image)
        pixels = image if isinstance(image, Tensor) else v2.functional.pil_to_tensor(image)
        # Make each channel contiguous first, since arithmetic on interleaved channels cannot use vector instructions.
        pixels = pixels.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        pixels.sub_(self._mean).div_(self._std)
        return self._erasing(pixels) if self._erasing else pixels

    def _resize_to(self, size: int) -> None:
        """Build the transforms for images of this size."""
        config, side = self.augment, int(size / self._crop_fraction + 1e-6)
        if config.has_crop:
            crop_class = _TorchResizedCrop if self._torch_resizes else v2.RandomResizedCrop
            crops = [crop_class(size, *config.crop_ranges, mode) for mode in interpolation_modes(self._interpolation)]
            crop: list[Any] = [_OnOneImage(*crops)]
        else:
            mode = interpolation_modes(self._interpolation)[-1]
            crop = [v2.Resize([side, side] if self._squash else [side], mode), v2.CenterCrop(size)]
        after_crop = [*map(_OnOneImage, shift_and_flips(config, size, 0)), *self._policy(size), *colour_jitter(config)]
        self.size, self._transforms = size, crop + after_crop
        # With no random crop and a `crop_fraction` of 1, the resize and the centre crop do nothing to an image that
        # already has the final size. Such an image skips them.
        self._transforms_at_final_size = after_crop if side == size and not config.has_crop else self._transforms

    def _policy(self, size: int) -> list[Any]:
        """Return the transforms for `auto_augment`. The policies are faster on Pillow images than on tensors."""
        config = self.augment
        if (name := config.auto_augment) is None:
            return []
        options: dict[str, Any] = {
            key: vars(config)[key] for key in ("magnitude", "num_ops") if vars(config)[key] is not None
        }
        if config.interpolation in ("bilinear", "bicubic"):
            options["interpolation"] = v2.InterpolationMode.BILINEAR  # torchvision's policies have no bicubic.
        to_pillow = [_as_pillow] if self._torch_resizes else []
        if name in _POLICIES:
            return [*to_pillow, _POLICIES[name](**options)]
        if name in ("imagenet", "cifar10", "svhn"):
            return [*to_pillow, v2.AutoAugment(v2.AutoAugmentPolicy(name), **options)]
        create = targets.locate("timm.data.create_transform", "data.augment.auto_augment")
        arguments = {"auto_augment": name, "interpolation": self._interpolation, "mean": self._fill}
        try:  # The policy is the second of the three stages of timm's transform.
            return [_as_pillow, create(size, is_training=True, color_jitter=None, separate=True, **arguments)[1]]
        except (AssertionError, ValueError, KeyError):
            cure = "Use randaugment, trivial, augmix, imagenet, or one of timm's, such as rand-m9-mstd0.5-inc1."
            raise Refusal(f"data.augment.auto_augment cannot be {name!r}.", cure) from None

    def _try_transform(self, level: int, key: str) -> Any:
        """Apply the user's transform to an image whose pixels all have the grey `level`, and return the result."""
        assert self._transform is not None
        mode, side = "L" if len(self._mean) == 1 else "RGB", 2 * self.size
        try:
            return self._transform(Image.new("L", (side, side), level).convert(mode))
        except Exception as error:
            raise Refusal(f"{key} fails on an image: {first_line(error)}", "It must take one Pillow image.") from None

    def _compare_normalisation(self) -> None:
        """Add a `BlockingNote` if the user's training transform normalises images differently from validation.

        The transform runs on some black and some white images, and validation's normalisation is undone on the results.
        If the two normalisations agree, the darkest result is near 0 and the brightest near 255. Random augmentation
        does not disturb this test, since it can only move black and white towards grey.
        """
        with seeding.preserved():
            seeding.seed_all(0)
            tries = [self._try_transform(level, "data.transform") for level in (0, 255) * 16]
        if all(isinstance(image, Tensor) and image.dim() == 3 and len(image) == len(self._mean) for image in tries):
            levels = torch.stack([(image * self._std + self._mean).flatten(1).median(1).values for image in tries])
            if levels.amin(0).abs().max() > 8 or (levels.amax(0) - 255).abs().max() > 8:
                cause = "data.transform normalises otherwise than validation, which uses data.mean and data.std."
                cure = "Set data.mean and data.std to the values in data.transform, or set data.val_transform."
                self.notes.append(BlockingNote(cause, cure))


def augmented(dataset: Any, pipeline: Pipeline, mixup: float, cutmix: float) -> Any:
    """Add to `dataset` the parts of augmentation that do not act on a single image, and return the result.

    The dataset gets the notes of its `pipeline`, and a `set_epoch` method if the image size changes between epochs. If
    `mixup` or `cutmix` is not 0, the dataset is wrapped in a `Mixup` with these parameters.
    """
    dataset.notes = [*getattr(dataset, "notes", []), *pipeline.notes]
    if mixup or cutmix:
        dataset = Mixup(dataset, mixup, cutmix)
    # Add `set_epoch` only if it is needed, since it makes the loader restart its workers in each epoch.
    if pipeline.augment.sizes:
        dataset.set_epoch, dataset.image_sizes = pipeline.set_epoch, set(pipeline.augment.sizes.values())
    return dataset


def as_transform(given: Any, key: str) -> Callable[..., Any] | None:
    """Turn `given`, the value of the setting `key`, into a transform. Return None if the setting is empty.

    The value may be a callable, a dotted name, a dict with a `_target_`, or a list of those. Anything else is refused.
    """
    if isinstance(given, list | tuple):
        return v2.Compose([as_transform(item, key) for item in given]) if given else None
    if isinstance(given, str):
        given = targets.locate(given, key)
        return given() if isinstance(given, type) else given
    if targets.is_spec(given):
        return targets.factory(given) if given.get("_partial_") else targets.factory(given)()
    if given is not None and not callable(given):
        raise Refusal(f"{key} is {given!r}, which cannot be called.", f"Set {key}._target_, and its arguments.")
    return given


def require_size(size: Any) -> None:
    """Refuse a `size` that is not a whole number of pixels."""
    if not isinstance(size, int) or size < 1:
        raise Refusal(f"data.train_size and data.val_size must be whole numbers of pixels, but one is {size!r}.")


def interpolation_modes(name: str) -> list[v2.InterpolationMode]:
    """Return the modes to choose from for the interpolation with this `name`. Only "random" has more than one."""
    return list(map(v2.InterpolationMode, ["bilinear", "bicubic"] if name == "random" else [name]))


def shift_and_flips(config: AugmentConfig, size: int, fill: Any) -> list[Any]:
    """Return the transforms for the shift and the flips of `config`, on images of `size`. A shift pads with `fill`."""
    transforms = [v2.RandomCrop(size, padding=max(1, size // 8), fill=fill)] if config.shift else []
    flips = (v2.RandomHorizontalFlip, config.hflip), (v2.RandomVerticalFlip, config.vflip)
    return transforms + [flip(probability) for flip, probability in flips if probability]


def colour_jitter(config: AugmentConfig) -> list[Any]:
    """Return the colour jitter of `config`, in a list that is empty if it has none."""
    jitter = config.color_jitter
    return [v2.ColorJitter(*(jitter * 3 if len(jitter) == 1 else jitter))] if jitter and any(jitter) else []


def erasing(config: AugmentConfig) -> Any:
    """Return the random erasing of `config`, which works on normalised images, or None if it has none."""
    value: Any = "random" if config.re_mode == "pixel" else 0
    return v2.RandomErasing(config.re_prob, value=value, inplace=True) if config.re_prob else None


def _is_raw(image: Any) -> bool:
    """Return whether `image` has not been converted to floats yet."""
    return isinstance(image, Image.Image) or (isinstance(image, Tensor) and image.dtype == torch.uint8)


def _as_pillow(image: Any) -> Image.Image:
    return v2.functional.to_pil_image(image) if isinstance(image, Tensor) else image
