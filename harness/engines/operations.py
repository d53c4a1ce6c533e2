"""Telling the operations that need a parameter's values from those that need only its metadata, such as the shape."""

from typing import Any

_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__dir__", "get_device"),
    *("is_floating_point", "is_complex", "is_inference", "requires_grad_", "retain_grad"),
    *("register_hook", "register_post_accumulate_grad_hook"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
}


def classify(function: Any) -> tuple[str, bool]:
    """Return the name of the `function` that `__torch_function__` received, and whether it needs the values.

    For an access to a property, the name is that of the property.
    """
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        name = getattr(function.__self__, "__name__", "")
        return name, name in _VIEW_PROPERTIES
    return name, name not in _METADATA
