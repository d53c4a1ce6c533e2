"""What an optimizer needs to see at once. That is known from a list or declared, and never guessed from a trial."""

from enum import Enum
from typing import Any

from harness.compat.torch_names import has_step_hooks
from harness.optim.muon import Muon


class Kind(Enum):
    """The values are the names by which users declare them."""

    ELEMENTWISE = "elementwise"  # an element's update depends on that element alone, so any flat piece will do
    PER_PARAMETER = "per_parameter"  # it depends on the element's whole parameter, and on no other
    UNKNOWN = "auto"


# By package and class. A subclass is not covered: it may add a clip, or anything else.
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


def kind_of(optimizer: Any, group: dict[str, Any], configured: str) -> Kind:
    """The kind of one of the optimizer's groups. `configured` is `trainer.optimizer_kind`."""
    kind = _known_kind(optimizer, group)
    return _declared_kind(optimizer, configured) if kind is Kind.UNKNOWN else kind


def is_known(optimizer: Any) -> bool:
    """Whether it is on the lists, and as it came from its library."""
    return _known_kind(optimizer, optimizer.param_groups[0]) is not Kind.UNKNOWN


def _known_kind(optimizer: Any, group: dict[str, Any]) -> Kind:
    if type(optimizer) is Muon:
        kind = Kind.PER_PARAMETER if group["use_muon"] else Kind.ELEMENTWISE
    elif _is_among(optimizer, _ELEMENTWISE):  # timm's `caution` divides by a mean over the parameter
        kind = Kind.PER_PARAMETER if group.get("caution") else Kind.ELEMENTWISE
    elif _is_among(optimizer, _PER_PARAMETER):
        kind = Kind.PER_PARAMETER
    else:
        return Kind.UNKNOWN
    # A torch scheduler wraps `step`, only to count the calls.
    own_step = vars(optimizer).get("step")
    is_replaced = own_step is not None and not (
        getattr(getattr(own_step, "__code__", None), "co_filename", "").endswith("lr_scheduler.py")
    )
    return Kind.UNKNOWN if is_replaced or has_step_hooks(optimizer) else kind


def _declared_kind(optimizer: Any, configured: str) -> Kind:
    """From an attribute `elementwise` or `per_parameter`, or else from `trainer.optimizer_kind`.

    A declaration speaks for the `step` that it stands beside, and not for one that a subclass has put in its place.
    """
    for holder in (optimizer, *type(optimizer).__mro__):
        for kind in (Kind.ELEMENTWISE, Kind.PER_PARAMETER):
            if vars(holder).get(kind.value) is True:
                return kind
        if holder is not optimizer and "step" in vars(holder):
            break
    return Kind(configured)


def global_clip(optimizer: Any) -> float | None:
    """The limit to which timm's LAMB clips the norm of all its gradients: the one thing in it that couples them."""
    return optimizer.defaults["max_grad_norm"] if _is_among(optimizer, {"timm": "Lamb"}) else None


def _is_among(optimizer: Any, classes: dict[str, str]) -> bool:
    kind = type(optimizer)
    return kind.__qualname__ in classes.get(kind.__module__.partition(".")[0], "").split()
