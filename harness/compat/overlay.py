"""Patches a module, such as `torch.distributed`, for just one of the library files that import it."""

from typing import Any


class Overlay:
    """A stand-in for `module` in which the attributes in `names` are replaced.

    Assign the stand-in to the name under which the library imported that module.
    """

    def __init__(self, module: Any, **names: Any) -> None:
        self.__dict__.update(vars(module), **names)
