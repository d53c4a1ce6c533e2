"""`data.mixup` and `data.cutmix`, in a way that does not depend on how the ranks divide a batch."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from harness.errors import Refusal

LabelledImage = tuple[Tensor, Any]


class Mixup(Dataset):
    """The images of `unmixed`, each mixed with another one, and with soft labels.

    The loader mixes the samples of a shuffled global batch in pairs, through `mix_pair`, and so decodes each image
    once. A sample that is read by its index draws a partner from the whole dataset.

    Args:
        unmixed: Pairs of an image and its class number.
        mixup: The parameter of mixup's Beta distribution, or 0 for no mixup.
        cutmix: The same for cutmix. If both methods are on, each pair gets one of them at random.

    Raises:
        Refusal: A parameter is negative.
    """

    def __init__(self, unmixed: Any, mixup: float, cutmix: float) -> None:
        if mixup < 0 or cutmix < 0:
            raise Refusal("data.mixup and data.cutmix are Beta parameters, and cannot be negative.", "0 turns one off.")
        self.unmixed = unmixed
        self.classes, self.notes = unmixed.classes, getattr(unmixed, "notes", [])
        self.preparation = getattr(unmixed, "preparation", {})
        self.targets = unmixed.targets  # These are the labels before mixing. Mixing keeps the classes' frequencies.
        methods = ((v2.MixUp, mixup), (v2.CutMix, cutmix))
        mixers = [method(alpha=float(alpha), num_classes=len(self.classes)) for method, alpha in methods if alpha]
        self._mix = v2.RandomChoice(mixers)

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
        images, labels = self._mix(torch.stack([first[0], second[0]]), torch.tensor([first[1], second[1]]))
        return list(zip(images, labels, strict=True))
