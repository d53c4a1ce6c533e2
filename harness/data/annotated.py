"""Preprocessing and augmentation of an image together with its boxes or its mask.

Every image becomes a square of one size. If images were padded to the largest one in their batch, a sample would depend
on the rest of the batch. The result would then change with the number of ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2

from harness.config import augment as augment_config
from harness.data import augment as augmenting
from harness.errors import Refusal

UNLABELLED = -100  # the label of a mask's padding, which no loss or metric counts
_FILL: dict[Any, Any] = {tv_tensors.Mask: UNLABELLED, "others": 0}  # what v2 transforms pad a mask and an image with


class AnnotatedPipeline:
    """Turns a Pillow image into a normalised square tensor, and makes the same geometric changes to its target.

    `size`, `augment`, `mean`, `std` and `is_training` are as in `augment.Pipeline`.

    Args:
        squash: Whether to stretch the image to the square. Otherwise it is padded on the right or at the bottom.
        transform: The user's v2 transform of a training image and its target. It runs before all other steps.
        val_transform: The user's v2 transform of all other images and their targets. It must not move or resize
            anything.

    Attributes:
        settings: The size, resizing and normalisation, as checkpoints record them.

    Raises:
        Refusal: A setting is invalid.
    """

    def __init__(
        self,
        size: int,
        augment: Any,
        mean: Sequence[float],
        std: Sequence[float],
        squash: bool,
        transform: Any = None,
        val_transform: Any = None,
        is_training: bool = False,
    ) -> None:
        augmenting.require_size(size)
        self.augment = config = augment_config.read(augment)
        if config.auto_augment:
            cure = "Use scale, flips and color_jitter, or name a v2 transform as data.transform."
            raise Refusal("the policies of data.augment cannot move boxes or masks along with the image.", cure)
        if config.interpolation == "lanczos":
            raise Refusal("images with boxes or masks cannot be resized by lanczos.", "Use bilinear or bicubic.")
        self._key = "data.transform" if is_training else "data.val_transform"
        self._transform = augmenting.as_transform(transform if is_training else val_transform, self._key)
        self._given_size, self._squash, self._is_training = size, squash, is_training
        self._mean, self._std = (torch.tensor(values).float().view(-1, 1, 1) for values in (mean, std))
        self._erasing = augmenting.erasing(config)
        self.is_random = config != augment_config.AugmentConfig() or self._transform is not None
        self.settings = {"size": size, "crop_fraction": 1.0, "interpolation": "bilinear", "squash": squash}
        self.settings |= {"mean": list(mean), "std": list(std), "is_annotated": True}
        self._resize_to(size)

    def set_epoch(self, epoch: int) -> None:
        """Switch to the image size that `data.augment.sizes` gives for `epoch`."""
        self._resize_to(self.augment.size_in(epoch, self._given_size))

    def fitted_size(self, height: int, width: int) -> list[int]:
        """Return the height and width that an image of this `height` and `width` has in the square, without padding."""
        if self._squash:
            return [self._size, self._size]
        return [max(1, round(side * self._size / max(height, width))) for side in (height, width)]

    def with_boxes(self, image: Image.Image, boxes: Tensor, labels: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Return the preprocessed `image`, and a dict with the `boxes` and `labels` that are still visible.

        Each box has its left, top, right and bottom edge, in pixels.
        """
        boxes = tv_tensors.BoundingBoxes(boxes.float(), format="XYXY", canvas_size=(image.height, image.width))
        pixels, target = self._run(image, {"boxes": v2.functional.clamp_bounding_boxes(boxes), "labels": labels})
        boxes = v2.functional.clamp_bounding_boxes(target["boxes"]).as_subclass(Tensor)
        is_visible = (boxes[:, 2:] > boxes[:, :2] + 0.01).all(1)
        return self._padded(pixels, 0), {"boxes": boxes[is_visible], "labels": target["labels"][is_visible]}

    def with_mask(self, image: Image.Image, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the preprocessed `image` and `mask`, both padded to the square."""
        pixels, mask = self._run(image, tv_tensors.Mask(mask))
        return self._padded(pixels, 0), self._padded(mask.as_subclass(Tensor).long(), UNLABELLED)

    def _resize_to(self, size: int) -> None:
        config, self._size = self.augment, size
        self._after_crop = [*augmenting.shift_and_flips(config, size, _FILL), *augmenting.colour_jitter(config)]

    def _run(self, image: Image.Image, target: Any) -> tuple[Tensor, Any]:
        """Return the normalised image and its target, both still without padding."""
        pixels = v2.functional.to_image(image)
        if self._transform:
            pixels, target = self._users_transform(pixels, target)
        pixels, target = self._fitted(pixels, target)
        if self.augment.shift:  # The shift is a random crop of the square's size, so pad to that size first.
            margins = [0, 0, self._size - pixels.shape[-1], self._size - pixels.shape[-2]]
            pixels, target = v2.Pad(margins, _FILL)(pixels, target)
        for transform in self._after_crop:
            pixels, target = transform(pixels, target)
        pixels = v2.functional.to_dtype(pixels.as_subclass(Tensor), torch.float32, scale=True)
        pixels = (pixels - self._mean) / self._std
        return self._erasing(pixels) if self._erasing else pixels, target

    def _fitted(self, pixels: Tensor, target: Any) -> tuple[Tensor, Any]:
        """Make the random crop if there is one, and resize the image and its target to fit the square."""
        config, size = self.augment, self.fitted_size(*pixels.shape[-2:])
        is_mask = isinstance(target, tv_tensors.Mask)
        geometry = target if is_mask else target["boxes"]
        if config.has_crop:
            size, region = [self._size] * 2, v2.RandomResizedCrop.get_params(pixels, *config.crop_ranges)
            pixels, geometry = v2.functional.crop(pixels, *region), v2.functional.crop(geometry, *region)
        modes = augmenting.interpolation_modes(config.interpolation or "bilinear")
        pixels = v2.functional.resize(pixels, size, modes[int(torch.randint(len(modes), ()))])
        if not is_mask:
            return pixels, target | {"boxes": v2.functional.resize(geometry, size)}
        # By default torchvision resizes a `Mask` with NEAREST, which shifts it against the image by half a pixel.
        labels = v2.functional.resize(geometry.as_subclass(Tensor)[None], size, v2.InterpolationMode.NEAREST_EXACT)
        return pixels, tv_tensors.Mask(labels[0])

    def _users_transform(self, pixels: Tensor, target: Any) -> tuple[Tensor, Any]:
        """Run the user's transform, and return its results as torchvision's typed tensors again."""
        assert self._transform is not None
        result = self._transform(pixels, target)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise Refusal(f"{self._key} must return the image and its target.", "Use torchvision's v2 transforms.")
        changed, new = v2.functional.to_image(result[0]), result[1]
        if changed.is_floating_point() and not -0.01 <= changed.min() <= changed.max() <= 1.01:
            raise Refusal(f"{self._key} normalises the image.", "Leave that to data.mean and data.std.")
        before, after = (part["boxes"] if isinstance(part, dict) else part for part in (target, new))
        if not self._is_training and not (changed.shape == pixels.shape and torch.equal(before, after)):
            raise Refusal(
                f"{self._key} moves or resizes the image, so predictions could not be mapped back to the original.",
                "Take that step out of the transform. To resize, set data.val_size.",
            )
        if isinstance(new, dict):
            if isinstance(after, tv_tensors.BoundingBoxes):  # The transform may have converted them from corners.
                after = v2.functional.convert_bounding_box_format(after, new_format="XYXY")
            boxes = tv_tensors.BoundingBoxes(after, format="XYXY", canvas_size=changed.shape[-2:])
            return changed, new | {"boxes": boxes}
        return changed, tv_tensors.Mask(after)

    def _padded(self, tensor: Tensor, value: int) -> Tensor:
        height, width = tensor.shape[-2:]
        return nn.functional.pad(tensor, (0, self._size - width, 0, self._size - height), value=value)
