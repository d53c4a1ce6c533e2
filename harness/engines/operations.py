"""Telling the operations on a parameter that need its values from those that need only its shape or type."""

from typing import Any

_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__dir__", "get_device"),
    *("is_floating_point", "is_complex", "is_inference", "requires_grad_", "retain_grad"),
    *("register_hook", "register_post_accumulate_grad_hook"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
}


def classify(function: Any) -> tuple[str, bool]:
    """The name of an operation or a property that `__torch_function__` is given, and whether it needs the values."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        name = getattr(function.__self__, "__name__", "")
        return name, name in _VIEW_PROPERTIES
    return name, name not in _METADATA
