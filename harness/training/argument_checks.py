"""Checks on the values that users pass to a Trainer's methods. Each error says how to mend the mistake."""

import inspect
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from harness.errors import Refusal


def number(value: Any, what: str) -> float:
    """Return `value` as a float, or refuse it. `what` names the value in the error."""
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise Refusal(f"{what} is not one number.", "Give a number, or a tensor of one element.") from None


def logged_values(values: Any) -> dict[str, float]:
    """Return the `values` that `Trainer.log` was given, as floats by name. Refuses anything but a dict of numbers."""
    if not isinstance(values, Mapping):
        raise Refusal(f"log was given a {type(values).__name__}.", "Pass a dict, such as {'train/NAME': value}.")
    for name in values:
        if not isinstance(name, str) or name in ("", "step"):
            raise Refusal(f"a value cannot be logged as {name!r}.", "Give it another name, such as train/NAME.")
    return {name: number(value, f"the logged value {name}") for name, value in values.items()}


def image(tag: str, value: Any) -> np.ndarray:
    """Return the picture `value` as a uint8 array of height x width x 3, the form that loggers expect.

    Raises:
        Refusal: The picture has another shape or type. The message names it by its `tag`.
    """
    if isinstance(value, Tensor):
        value = (value.float() if value.is_floating_point() else value).detach().cpu()
    array = np.asarray(value.convert("RGB") if isinstance(value, Image.Image) and value.mode == "P" else value)
    if array.dtype.kind == "f":  # As in TensorBoard, 0 is black and 1 is white.
        array = (np.nan_to_num(array).clip(0, 1) * 255).round().astype(np.uint8)
    given_shape = array.shape
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and len(array) in (1, 3) and array.shape[2] != 3:  # The channels come first.
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3):
        raise Refusal(
            f"the image {tag} is {array.dtype} of shape {given_shape}.",
            "Pass one grey or RGB image, as uint8 or as floats from 0 to 1. torchvision's make_grid joins a batch.",
        )
    return np.broadcast_to(array, (*array.shape[:2], 3)).copy()


def path(value: Any, method: str) -> Path:
    """Return `value` as a Path, or refuse it. `method` names the Trainer's method in the error."""
    try:
        return Path(value)
    except TypeError:
        raise Refusal(f"{method} was given {value!r}.", "Pass a path.") from None


def check_step(samples: Any, loss: Any, count: Any) -> None:
    """Refuse values of `samples`, `loss` or `count` that `Trainer.step` could not use."""
    is_whole = isinstance(samples, numbers.Real | Tensor) and number(samples, "samples").is_integer()
    if samples is not None and not (is_whole and samples >= 0):
        raise Refusal(f"samples is {samples!r}.", "Pass how many samples the batch has. A loss is passed as loss=...")
    if isinstance(loss, nn.Module) and type(loss).__module__.startswith("torch.nn."):
        raise Refusal(
            f"loss is a {type(loss).__name__}, which takes outputs and targets, not the model and the batch.",
            "Pass loss=lambda model, batch: criterion(model(batch[0]), batch[1]).",
        )
    for name, function, parameters in (("loss", loss, ["model", "batch"]), ("count", count, ["batch"])):
        if function is not None and not takes(function, parameters):
            raise Refusal(f"{name} is {function!r}.", f"Pass a function of ({', '.join(parameters)}).")


def takes(function: Any, arguments: list[str]) -> bool:
    """Return whether `function` can be called with as many positional arguments as `arguments` names."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # A function that is written in C has no signature.
        pass
    return True
