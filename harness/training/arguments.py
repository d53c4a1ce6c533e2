"""Checks on what users pass to a Trainer's methods."""

import inspect
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from harness.errors import Refusal


def number(value: Any, what: str) -> float:
    """The value as a float. `what` names it in the error."""
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise Refusal(f"{what} is not one number.", "Give a number, or a tensor of one element.") from None


def logged_values(values: Any) -> dict[str, float]:
    """What `log` was given, as floats by name."""
    if not isinstance(values, Mapping):
        raise Refusal(f"log was given a {type(values).__name__}.", "Pass a dict, such as {'train/NAME': value}.")
    for name in (name for name in values if not isinstance(name, str) or name in ("", "step")):
        raise Refusal(f"a value cannot be logged as {name!r}.", "Give it another name, such as train/NAME.")
    return {name: number(value, f"the logged value {name}") for name, value in values.items()}


def image(tag: str, value: Any) -> np.ndarray:
    """A picture in the one form that loggers are promised."""
    array = np.asarray(
        (value.float() if value.is_floating_point() else value).detach().cpu() if isinstance(value, Tensor) else value
    )
    if array.dtype.kind == "f":  # as in TensorBoard, 0 is black and 1 is white
        array = (np.nan_to_num(array).clip(0, 1) * 255).round().astype(np.uint8)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3:
        raise Refusal(
            f"the image {tag} is {array.dtype} of shape {array.shape}.",
            "Pass height x width x 3, as uint8 or as floats from 0 to 1.",
        )
    return array


def path(value: Any, method: str) -> Path:
    """The value as a path."""
    try:
        return Path(value)
    except TypeError:
        raise Refusal(f"{method} was given {value!r}.", "Pass a path.") from None


def check_step(samples: Any, loss: Any, count: Any) -> None:
    """The options of `step`."""
    is_whole = isinstance(samples, numbers.Real | Tensor) and number(samples, "samples").is_integer()
    if samples is not None and not (is_whole and samples >= 0):
        raise Refusal(f"samples is {samples!r}.", "Pass how many samples the batch has. A loss is passed as loss=...")
    if isinstance(loss, nn.Module) and type(loss).__module__.startswith("torch.nn."):
        raise Refusal(
            f"loss is a {type(loss).__name__}, which takes outputs and targets, not the model and the batch.",
            "Pass loss=lambda model, batch: criterion(model(batch[0]), batch[1]).",
        )
    for name, function, parameters in (("loss", loss, ["model", "batch"]), ("count", count, ["batch"])):
        try:
            if function is not None:
                inspect.signature(function).bind(*parameters)
        except TypeError:
            raise Refusal(f"{name} is {function!r}.", f"Pass a function of ({', '.join(parameters)}).") from None
        except ValueError:  # functions written in C have no signature
            pass
