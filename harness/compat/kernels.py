"""Replaces some of torch's kernels in this process, in a way that can be undone."""

import warnings
from collections.abc import Callable

import torch


class KernelOverrides:
    """A set of replacement kernels that can be switched on and off.

    Args:
        register: Adds the kernels to a library of `aten` operators. It is called whenever they are switched on.
    """

    def __init__(self, register: Callable[[torch.library.Library], None]) -> None:
        self._register = register
        self._library: torch.library.Library | None = None

    def switch(self, on: bool) -> None:
        """Use the replacement kernels if `on`, and otherwise torch's own."""
        if not on:
            self._library = None  # dropping a Library removes its kernels
        elif self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
                self._register(self._library)
