"""Patches a module, such as `torch.distributed`, for just one of the library files that import it."""

from typing import Any


class Overlay:
    """A stand-in for `module` in which the attributes in `names` are replaced.

    Assign the stand-in to the name under which the library's file imported that module. For example, after
    `library_file.dist = Overlay(torch.distributed, all_reduce=ours)`, only that file calls our `all_reduce`.
    """

    def __init__(self, module: Any, **names: Any) -> None:
        self.__dict__.update(vars(module), **names)
