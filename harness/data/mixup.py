"""`data.mixup` and `data.cutmix`, in a way that does not depend on how the ranks divide a batch."""

import math
import random
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from harness.errors import Refusal

LabelledImage = tuple[Tensor, Any]


class Mixup(Dataset):
    """The images of `unmixed`, each mixed with another one, and with soft labels.

    The harness's loader pairs up the samples of a shuffled global batch and calls `mix_pair`, so each image is decoded
    only once. Other code may index this dataset directly. The sample is then mixed with a random partner from the whole
    dataset.

    Args:
        unmixed: Pairs of an image and its class number.
        mixup: The parameter of mixup's Beta distribution, or 0 for no mixup.
        cutmix: The parameter of cutmix's Beta distribution, or 0 for no cutmix. If both methods are on, each pair gets
            one of them at random.

    Raises:
        Refusal: A parameter is negative.
    """

    def __init__(self, unmixed: Any, mixup: float, cutmix: float) -> None:
        if mixup < 0 or cutmix < 0:
            raise Refusal(
                "data.mixup and data.cutmix are Beta parameters, and cannot be negative.",
                "Give a positive number, or 0 to turn that method off.",
            )
        self.unmixed = unmixed
        self.classes, self.notes = unmixed.classes, getattr(unmixed, "notes", [])
        self.preparation = getattr(unmixed, "preparation", {})
        self.targets = unmixed.targets  # These are the labels before mixing. Mixing keeps the classes' frequencies.
        self._methods = [(method, float(alpha)) for method, alpha in ((_blend, mixup), (_swap_patch, cutmix)) if alpha]

    def __len__(self) -> int:
        return len(self.unmixed)

    def __getitem__(self, index: int) -> LabelledImage:
        return self.mix_pair(self.unmixed[index], self.unmixed[int(torch.randint(len(self), ()))])[0]

    @property
    def fingerprint(self) -> str | None:
        """The fingerprint of the unmixed dataset, if that has one."""
        return getattr(self.unmixed, "fingerprint", None)

    def mix_pair(self, first: LabelledImage, second: LabelledImage) -> list[LabelledImage]:
        """Return `first` mixed with `second`, and `second` mixed with `first`."""
        method, alpha = random.choice(self._methods)
        images, share = method(first[0], second[0], random.betavariate(alpha, alpha))
        labels = torch.zeros(len(self.classes)), torch.zeros(len(self.classes))
        for row, own, other in zip(labels, (first, second), (second, first), strict=True):
            row[own[1]] += share
            row[other[1]] += 1 - share
        return list(zip(images, labels, strict=True))


# torchvision's MixUp and CutMix take a batch. For a pair they would copy each image four times, whereas `_blend` and
# `_swap_patch` copy it once.
def _blend(first: Tensor, second: Tensor, share: float) -> tuple[list[Tensor], float]:
    """Return mixup's two images, and `share`. The first image is `share * first + (1 - share) * second`."""
    return [torch.lerp(second, first, share), torch.lerp(first, second, share)], share


def _swap_patch(first: Tensor, second: Tensor, share: float) -> tuple[list[Tensor], float]:
    """Return cutmix's two images, and the fraction of its own pixels that each image has kept.

    That fraction is about `share`, or more if the patch reaches over the image's border.
    """
    spans = []
    for size in first.shape[-2:]:
        centre, reach = random.randrange(size), int(size * math.sqrt(1 - share) / 2)
        spans.append(slice(max(0, centre - reach), centre + reach))
    images, patch = [first.clone(), second.clone()], (..., spans[0], spans[1])
    images[0][patch], images[1][patch] = second[patch], first[patch]
    return images, 1 - first[patch].numel() / first.numel()
