"""Replacing some of torch's own kernels, in this process and for as long as is wanted."""

import warnings
from collections.abc import Callable

import torch


class KernelOverrides:
    """`register` puts kernels into a library of `aten` operators, each time that they are switched on."""

    def __init__(self, register: Callable[[torch.library.Library], None]) -> None:
        self._register = register
        self._library: torch.library.Library | None = None

    def switch(self, on: bool) -> None:
        """Use these kernels, or torch's own again."""
        if not on:
            self._library = None  # dropping a Library removes its kernels
        elif self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
                self._register(self._library)
