"""Decides whether an optimizer can work on flat shards, or needs full parameters.

The answer comes from a list of known classes, or from the user's declaration. It is never guessed from a trial run. A
trial on small tensors would miss an optimizer that factors only large matrices, and would miss a gradient clip whose
limit the trial's gradients do not reach.
"""

from enum import Enum
from typing import Any

from harness.compat.torch_names import has_step_hooks
from harness.optim import closures
from harness.optim.muon import Muon


class OptimizerKind(Enum):
    """What an element's update depends on. The values are the choices of `trainer.optimizer_kind`."""

    ELEMENTWISE = "elementwise"  # It depends only on that element, so any flat shard can be updated alone.
    PER_PARAMETER = "per_parameter"  # It depends on the element's whole parameter, but on no other.
    CLOSURE = "closure"  # It depends on all parameters and on further evaluations of the loss; see closures.py.
    UNKNOWN = "auto"  # It may depend on other parameters, so each step must be checked.


# Class names by package. A subclass does not count as known, since it may, for example, add a global clip.
_ELEMENTWISE = {
    "torch": "SGD Adam AdamW Adamax NAdam RAdam RMSprop Rprop Adadelta Adagrad ASGD",
    "timm": "Lion NAdamW AdamWLegacy RMSpropTF SGDW",
    "schedulefree": "AdamWScheduleFree RAdamScheduleFree SGDScheduleFree",
}
_PER_PARAMETER = {
    "torch": "Adafactor Muon",
    "timm": "Adafactor AdafactorBigVision Lamb Lars",
    "transformers": "Adafactor",
}


def kind_of(optimizer: Any, group: dict[str, Any], configured: str) -> OptimizerKind:
    """Return the kind of `optimizer` for its parameter group `group`.

    `configured` is `trainer.optimizer_kind`, which counts only if the optimizer is unknown and declares no kind itself.
    """
    if known := _known_kind(optimizer, group):
        return known
    if closures.is_required(optimizer):
        return OptimizerKind.CLOSURE
    return _declared_kind(optimizer) or OptimizerKind(configured)


def is_known(optimizer: Any) -> bool:
    """Return whether this module lists the class of `optimizer`, and the instance is unmodified.

    An instance counts as modified if it has step hooks, or if its `step` has been replaced.
    """
    return _known_kind(optimizer, optimizer.param_groups[0]) is not None


def global_clip(optimizer: Any) -> float | None:
    """If `optimizer` is timm's LAMB, return its limit on the global gradient norm. Otherwise return None.

    That clip is the only part of LAMB in which one parameter's update depends on other parameters. On a sharded engine,
    `LocalOptimizer` turns LAMB's clip off, and itself clips by the norm over all ranks.
    """
    return optimizer.defaults["max_grad_norm"] if _is_among(optimizer, {"timm": "Lamb"}) else None


def _known_kind(optimizer: Any, group: dict[str, Any]) -> OptimizerKind | None:
    if type(optimizer) is Muon:
        needs_full_params = group["use_muon"]
    elif _is_among(optimizer, _ELEMENTWISE):
        needs_full_params = group.get("caution")  # timm's `caution` divides by a mean over the parameter.
    elif _is_among(optimizer, _PER_PARAMETER):
        needs_full_params = True
    else:
        return None
    if _has_replaced_step(optimizer) or has_step_hooks(optimizer):
        return None
    return OptimizerKind.PER_PARAMETER if needs_full_params else OptimizerKind.ELEMENTWISE


def _has_replaced_step(optimizer: Any) -> bool:
    """Return whether `step` was replaced on the instance. A torch scheduler's harmless wrapper does not count."""
    step = vars(optimizer).get("step")
    filename = getattr(getattr(step, "__code__", None), "co_filename", "")
    return step is not None and not filename.endswith("lr_scheduler.py")


def _declared_kind(optimizer: Any) -> OptimizerKind | None:
    """Return the kind that `optimizer` declares with the attribute `elementwise = True` or `per_parameter = True`.

    A base class's declaration does not hold for a subclass that overrides `step`.
    """
    for namespace in (optimizer, *type(optimizer).__mro__):
        for kind in (OptimizerKind.ELEMENTWISE, OptimizerKind.PER_PARAMETER):
            if vars(namespace).get(kind.value) is True:
                return kind
        if namespace is not optimizer and "step" in vars(namespace):
            break
    return None


def _is_among(optimizer: Any, classes: dict[str, str]) -> bool:
    cls = type(optimizer)
    return cls.__qualname__ in classes.get(cls.__module__.partition(".")[0], "").split()
