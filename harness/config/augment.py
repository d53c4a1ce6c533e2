"""The settings of `data.augment`, which is a preset's name or a section. Most keys have timm's names and meanings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from harness.config.parse import parse
from harness.config.schema import is_size_schedule, setting
from harness.errors import Refusal, suggest

_CROP = {"scale": [0.35, 1.0], "hflip": 0.5}
PRESETS: dict[str, dict[str, Any]] = {
    "none": {},
    "flip": {"hflip": 0.5},
    "shift": {"shift": True, "hflip": 0.5},
    "crop": _CROP,
    "randaugment": _CROP | {"auto_augment": "randaugment"},
    "trivial": _CROP | {"auto_augment": "trivial"},
}


@dataclass(frozen=True)
class AugmentConfig:
    """The random changes to a training image, in the order in which they are made."""

    sizes: Any = setting(
        None, "Progressive resizing: the training size from each epoch on, such as `{0: 128, 5: 224}`."
    )
    scale: list[float] | None = setting(None, "A random resized crop, whose share of the area lies in this range.")
    ratio: list[float] | None = setting(None, "The range of that crop's aspect ratio. Null: 3/4 to 4/3.")
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "random"] | None = setting(
        None, "For the crop and the policy. `random` is bilinear or bicubic. Null: `data.interpolation` for the crop."
    )
    shift: bool = setting(False, "Pad by an eighth of the size, and crop at random.")
    hflip: float = setting(0.0, "The probability of a horizontal flip.", least=0, most=1)
    vflip: float = setting(0.0, "The probability of a vertical flip.", least=0, most=1)
    auto_augment: str | None = setting(
        None,
        "A policy: torchvision's `randaugment`, `trivial`, `augmix`, or AutoAugment's `imagenet`, `cifar10` or `svhn`; "
        "or timm's, such as `rand-m9-mstd0.5-inc1`, `original` or `3a`.",
    )
    magnitude: int | None = setting(None, "For `randaugment`: its strength, from 0 to 30. Null: 9.", least=0, most=30)
    num_ops: int | None = setting(None, "For `randaugment`: the operations on each image. Null: 2.", least=1)
    color_jitter: list[float] | None = setting(
        None, "The jitter of brightness, contrast and saturation: one number for all, or three, or four with the hue."
    )
    re_prob: float = setting(0.0, "The probability of random erasing.", least=0, most=1)
    re_mode: Literal["pixel", "const"] = setting("pixel", "Erase with noise, or with the mean colour.")

    @property
    def has_crop(self) -> bool:
        """Whether images get a random resized crop."""
        return bool(self.scale or self.ratio)

    @property
    def crop_ranges(self) -> tuple[list[float], list[float]]:
        """The crop's `scale` and `ratio`. A range that is not set takes torchvision's default."""
        return self.scale or [0.08, 1.0], self.ratio or [3 / 4, 4 / 3]

    def size_in(self, epoch: int, otherwise: int) -> int:
        """Return the size of the images in `epoch`, counted from 0.

        If `sizes` is not set, or starts at a later epoch, return `otherwise`.
        """
        sizes = {int(start): size for start, size in (self.sizes or {}).items() if int(start) <= epoch}
        return sizes[max(sizes)] if sizes else otherwise


def read(augment: Any) -> AugmentConfig:
    """Return the settings in `augment`, which is the value of `data.augment`.

    The value is either a preset's name, or a section. A section may name a `preset`, and its other keys override that
    preset's settings.

    Raises:
        Refusal: A setting is invalid, or would have no effect.
    """
    values = dict(augment) if isinstance(augment, Mapping) else {"preset": augment}
    preset = values.pop("preset", None) or "none"
    if not isinstance(preset, str) or preset not in PRESETS:
        raise Refusal(f"data.augment cannot be {preset!r}.", suggest(str(preset), PRESETS))
    config = parse(AugmentConfig, PRESETS[preset] | values, "data.augment.")
    for key, bounds, most in (("scale", config.scale, 1), ("ratio", config.ratio, float("inf"))):
        if bounds is not None and not (len(bounds) == 2 and 0 < bounds[0] <= bounds[1] <= most):
            example = "[0.08, 1.0]" if key == "scale" else "[0.75, 1.33]"
            raise Refusal(f"data.augment.{key} is {bounds}.", f"Give its lowest and highest value, such as {example}.")
    jitter = config.color_jitter
    if jitter is not None and not (len(jitter) in (1, 3, 4) and min(jitter) >= 0 and sum(jitter[3:]) <= 0.5):
        raise Refusal(f"data.augment.color_jitter is {jitter}.", "Give 1, 3 or 4 numbers from 0 up; the hue up to 0.5.")
    if config.auto_augment != "randaugment" and (config.magnitude, config.num_ops) != (None, None):
        cure = "Set data.augment.auto_augment=randaugment. timm's policies have these in their names: rand-m9-n2."
        raise Refusal("data.augment.magnitude and num_ops are for torchvision's RandAugment.", cure)
    if config.sizes is not None and not is_size_schedule(config.sizes):
        raise Refusal(f"data.augment.sizes is {config.sizes}.", "Map epochs to sizes, such as {0: 128, 5: 224}.")
    return config
