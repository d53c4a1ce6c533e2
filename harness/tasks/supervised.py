"""What the built-in tasks share: taking a batch apart, calling the model, and checking labels against its head."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.data.loading.splits import LABEL_KEYS
from harness.engines.compilation import compiled_with_the_model
from harness.errors import Refusal, listing

IGNORE = -100


def unpack(batch: Any) -> tuple[Any, Tensor]:
    """A batch's inputs and targets."""
    if isinstance(batch, Mapping):
        key = next((key for key in LABEL_KEYS if key in batch), None)
        if key is None:
            raise Refusal(f"the batch has the keys {listing(batch)}, but its targets belong in {listing(LABEL_KEYS)}.")
        inputs: Any = {name: value for name, value in batch.items() if name != key and isinstance(value, Tensor)}
        inputs, targets = next(iter(inputs.values())) if len(inputs) == 1 else inputs, batch[key]
    elif isinstance(batch, tuple | list) and len(batch) >= 2:
        inputs, targets = batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    else:
        raise Refusal(f"a sample must be an (input, target) pair or a dict, but the batch is a {type(batch).__name__}.")
    if not isinstance(targets, Tensor):
        raise Refusal(f"targets must be class numbers, but they are {str(targets)[:60]}.", "Number the classes from 0.")
    return inputs, targets


def without_labels(batch: Any, model: nn.Module) -> Any:
    """The inputs of a batch that may have labels. A tuple's last item is one if the model does not require it."""
    if isinstance(batch, Mapping):
        tensors = {name: it for name, it in batch.items() if name not in LABEL_KEYS and isinstance(it, Tensor)}
        return next(iter(tensors.values())) if len(tensors) == 1 else tensors
    if not isinstance(batch, tuple | list):
        return batch
    arguments = inspect.signature(model.forward).parameters.values()
    required = sum(
        it.default is it.empty and it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD) for it in arguments
    )
    items = batch[:-1] if len(batch) > max(1, required) else batch
    return items[0] if len(items) == 1 else tuple(items)


def logits_of(model: nn.Module, inputs: Any) -> Tensor:
    """Call the model, and find the logits in what it returns."""
    if isinstance(inputs, Mapping):
        output = model(**inputs)
    else:
        output = model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    return logits_in(output)


def logits_in(output: Any) -> Tensor:
    """The logits in what a model returns."""
    if isinstance(output, Mapping):
        return output["out" if "out" in output and "logits" not in output else "logits"]  # torchvision's name
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)


@compiled_with_the_model
def mean_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
    """torch's, except that it is 0 where no target counts."""
    total = nn.functional.cross_entropy(logits, targets, weights, reduction="sum", label_smoothing=smoothing)
    if targets.is_floating_point():
        return total / len(targets)
    if weights is None:
        return total / (targets != IGNORE).sum().clamp(min=1)
    count = (weights[targets.clamp(min=0)] * (targets != IGNORE)).sum()
    return total / (count + (count == 0))


class Supervised:
    """Cross-entropy between a model's logits and a batch's targets.

    Labels are checked on the host. On CUDA, one outside the head would be a device assertion that names nothing.
    """

    def __init__(self, label_smoothing: float = 0.0) -> None:
        if not 0 <= label_smoothing < 1:
            raise Refusal(f"task.label_smoothing must be in [0, 1), but it is {label_smoothing}.")
        self.label_smoothing = label_smoothing
        self._lowest = self._highest = 0

    def expect_labels(self, lowest: int, highest: int) -> None:
        """Note labels that the data holds. The next forward refuses them if the head is too small."""
        self._lowest, self._highest = min(self._lowest, lowest), max(self._highest, highest)

    def count(self, batch: Any) -> float:
        """The targets that are not ignored."""
        targets = self._unpack(batch)[1]
        if targets.is_floating_point():  # probabilities, as from mixup
            if targets.dim() < 2:
                raise Refusal(
                    "the targets are floats.", "Class numbers must be integers; for other numbers, use task=regression."
                )
            return targets[..., 0].numel()
        labels = targets.cpu().numpy()  # NumPy's calls take a fraction of the time of torch's
        labels = labels[labels != IGNORE]
        if labels.size:
            self.expect_labels(int(labels.min()), int(labels.max()))
        return labels.size

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The mean cross-entropy over those targets."""
        return self._cross_entropy(*self._flat(model, batch))

    def _unpack(self, batch: Any) -> tuple[Any, Tensor]:
        return unpack(batch)

    def _logits(self, model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
        """With the classes in the last dimension."""
        return logits_of(model, inputs)

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return mean_cross_entropy(logits, targets, None, self.label_smoothing)

    def _flat(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """fp32 logits, one row a target."""
        inputs, targets = self._unpack(batch)
        return self._rows(self._logits(model, inputs, targets), targets)

    def _rows(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        self._require_fit(logits.shape, targets)
        width, soft = logits.shape[-1], targets.is_floating_point()
        return logits.reshape(-1, width).float(), targets.reshape(-1, width) if soft else targets.reshape(-1).long()

    def _require_fit(self, shape: torch.Size, targets: Tensor) -> None:
        width, soft = shape[-1], targets.is_floating_point()
        if self._lowest < 0 or self._highest >= width:
            raise Refusal(
                f"the data has the label {self._lowest if self._lowest < 0 else self._highest}, but the model's head "
                f"has {width} outputs, for labels 0 to {width - 1}.",
                "Enlarge the head, or number the labels from 0.",
            )
        if targets.numel() != (shape.numel() if soft else shape.numel() // width):
            raise Refusal(f"the model's output, {list(shape)}, does not fit the targets, {list(targets.shape)}.")
