"""Patching what one module of a library sees of another, and nothing else."""

from typing import Any


class Overlay:
    """A module with some names replaced. Assign it over the name under which the library imported that module."""

    def __init__(self, module: Any, **names: Any) -> None:
        self.__dict__.update(vars(module), **names)
