"""Code that the built-in tasks share: splitting a batch into inputs and targets, calling a model, and cross-entropy."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.config.parse import setting_value
from harness.data.loading.batches import Split
from harness.data.loading.splits import LABEL_KEYS
from harness.engines.transforms.compilation import compiled_with_the_model
from harness.errors import Refusal, listing

IGNORE = -100  # A target of this value counts in no loss or metric. It is torch's default `ignore_index`.


def unpack(batch: Any) -> tuple[Any, Tensor]:
    """Split `batch` into the model's inputs and the targets.

    A dict has its targets under one of `LABEL_KEYS`, and its other tensors are the inputs. A tuple or list has its
    targets last. A single input is returned by itself, and several as a dict or a tuple.

    Raises:
        Refusal: The batch has another form, or its targets are not a tensor.
    """
    if isinstance(batch, Mapping):
        key = next((key for key in LABEL_KEYS if key in batch), None)
        if key is None:
            raise Refusal(f"the batch has the keys {listing(batch)}, but its targets belong in {listing(LABEL_KEYS)}.")
        inputs, targets = _inputs_of_dict(batch, [key]), batch[key]
    elif isinstance(batch, tuple | list) and len(batch) >= 2:
        inputs = batch[0] if len(batch) == 2 else tuple(batch[:-1])
        targets = batch[-1]
    else:
        raise Refusal(f"a sample must be an (input, target) pair or a dict, but the batch is a {type(batch).__name__}.")
    if not isinstance(targets, Tensor):
        raise Refusal(f"targets must be class numbers, but they are {str(targets)[:60]}.", "Number the classes from 0.")
    return inputs, targets


def unpack_sample(split: Split, place: int) -> tuple[Any, Tensor]:
    """Return the inputs and targets of the sample at `place` in `split`, collated as a batch of one."""
    return unpack(split.collate([split.dataset[split.dataset_index(place)]]))


def without_labels(batch: Any, model: nn.Module) -> Any:
    """Return the inputs of a `batch` that may or may not have labels.

    If a tuple has more items than `model` has required arguments, its last item is taken to be the labels.
    """
    if isinstance(batch, Mapping):
        return _inputs_of_dict(batch, LABEL_KEYS)
    if not isinstance(batch, tuple | list):
        return batch
    arguments = inspect.signature(model.forward).parameters
    if isinstance(batch[0], Tensor) and batch[0].dim() == 3 and "images" in arguments:
        return batch  # a detector's list of images, each of its own size
    required = sum(  # the positional arguments that have no default
        argument.default is argument.empty and argument.kind <= argument.POSITIONAL_OR_KEYWORD
        for argument in arguments.values()
    )
    items = batch[:-1] if len(batch) > max(1, required) else batch
    return items[0] if len(items) == 1 else tuple(items)


def _inputs_of_dict(batch: Mapping[str, Any], label_keys: Sequence[str]) -> Any:
    """Return the tensors that are not under `label_keys`: a single one by itself, and several as a dict."""
    tensors = {name: value for name, value in batch.items() if name not in label_keys and isinstance(value, Tensor)}
    return next(iter(tensors.values())) if len(tensors) == 1 else tensors


def call_model(model: nn.Module, inputs: Any) -> Any:
    """Call `model` on `inputs`, and return its output.

    A dict is passed as keyword arguments. A tuple or list is passed as positional arguments, unless the model takes a
    list of samples, as a detector does. Anything else is passed as the only argument.
    """
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) and not _takes_a_list(model, inputs) else model(inputs)


def _takes_a_list(model: nn.Module, inputs: Sequence[Any]) -> bool:
    """Return whether `model` takes `inputs` as a single list of samples, as a detector takes its images."""
    arguments = inspect.signature(model.forward).parameters
    if any(argument.kind is argument.VAR_POSITIONAL for argument in arguments.values()):
        return False
    return len(inputs) > len(arguments) or list(arguments)[:2] in (["images"], ["images", "targets"])


def compute_logits(model: nn.Module, inputs: Any) -> Tensor:
    """Call `model` on `inputs`, and return the logits in its output."""
    return find_logits(call_model(model, inputs))


def find_logits(output: Any) -> Tensor:
    """Return the logits in a model's `output`: a tensor, a dict, a tuple with the logits first, or an object."""
    if isinstance(output, Mapping):  # torchvision's segmentation models call the logits "out"
        return output["out" if "out" in output and "logits" not in output else "logits"]
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)


@compiled_with_the_model
def mean_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
    """Return torch's mean cross-entropy, except that the result is 0 instead of NaN if no target counts.

    Args:
        logits: One row per target.
        targets: Class indices, or rows of class probabilities.
        weights: A weight per class, or None.
        smoothing: The amount of label smoothing.
    """
    total = nn.functional.cross_entropy(logits, targets, weights, reduction="sum", label_smoothing=smoothing)
    if targets.is_floating_point():
        return total / len(targets)
    if weights is None:
        return total / (targets != IGNORE).sum().clamp(min=1)
    count = (weights[targets.clamp(min=0)] * (targets != IGNORE)).sum()
    # Replace only a count of 0 with 1. `clamp(min=1)` would also change a sum of weights that lies between 0 and 1.
    return total / (count + (count == 0))


class Supervised:
    """The base of the tasks whose loss is the cross-entropy between a model's logits and a batch's targets.

    Labels are checked on the host: `count` records the labels' range, and the next forward compares the range with the
    model's number of outputs. Otherwise, on CUDA, a label out of range would trigger a device assertion that does not
    say what is wrong.

    `label_smoothing` is as in torch, and applies to training alone. A value outside [0, 1) is refused.
    """

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = setting_value(float, label_smoothing, "task.label_smoothing", least=0, below=1)
        self._lowest_label = self._highest_label = 0

    def expect_labels(self, lowest: int, highest: int) -> None:
        """Record that the data has labels from `lowest` to `highest`. The next forward checks the head's size."""
        self._lowest_label = min(self._lowest_label, lowest)
        self._highest_label = max(self._highest_label, highest)

    def count(self, batch: Any) -> float:
        """Return the number of targets that are not ignored, and record their range.

        Refuses targets that are floats, unless they are rows of class probabilities.
        """
        targets = self._unpack(batch)[1]
        if targets.is_floating_point():  # class probabilities, as from mixup
            if targets.dim() < 2:
                raise Refusal(
                    "the targets are floats.", "Class numbers must be integers; for other numbers, use task=regression."
                )
            return targets[..., 0].numel()
        labels = targets.cpu().numpy()  # NumPy does the next few operations much faster than torch
        labels = labels[labels != IGNORE]
        if labels.size:
            self.expect_labels(int(labels.min()), int(labels.max()))
        return labels.size

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the mean cross-entropy over the targets that are not ignored."""
        return self._cross_entropy(*self._forward_rows(model, batch))

    def _unpack(self, batch: Any) -> tuple[Any, Tensor]:
        """Return the inputs and the targets. Subclasses check or convert the targets here."""
        return unpack(batch)

    def _logits(self, model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
        """Run the model, and return logits with the classes in the last dimension."""
        return compute_logits(model, inputs)

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return mean_cross_entropy(logits, targets, None, self.label_smoothing)

    def _forward_rows(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Run the model, and return its fp32 logits and the targets, both with one row per target."""
        inputs, targets = self._unpack(batch)
        return self._rows(self._logits(model, inputs, targets), targets)

    def _rows(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Check that the logits fit the targets, and flatten both to one row per target. The logits become fp32."""
        self._require_fit(logits.shape, targets)
        classes = logits.shape[-1]
        targets = targets.reshape(-1, classes) if targets.is_floating_point() else targets.reshape(-1).long()
        return logits.reshape(-1, classes).float(), targets

    def _require_fit(self, shape: torch.Size, targets: Tensor) -> None:
        """Refuse logits of this `shape` unless they have a column for each of the labels, and a row for each target."""
        classes = shape[-1]
        if self._lowest_label < 0 or self._highest_label >= classes:
            raise Refusal(
                f"the data has the label {self._lowest_label if self._lowest_label < 0 else self._highest_label}, but "
                f"the model's head has {classes} outputs, for labels 0 to {classes - 1}.",
                "Enlarge the head, or number the labels from 0.",
            )
        if targets.numel() != (shape.numel() if targets.is_floating_point() else shape.numel() // classes):
            raise Refusal(f"the model's output, {list(shape)}, does not fit the targets, {list(targets.shape)}.")
