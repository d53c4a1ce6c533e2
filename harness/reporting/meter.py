"""Where a rank's time and memory go."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass
class Window:
    """Training alone: validation and saving are left out."""

    seconds: float = 0.0
    data_wait_s: float = 0.0
    steps: int = 0
    samples: int = 0
    tokens: int = 0

    def add(self, other: "Window") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


class Meter:
    def __init__(self, device: torch.device, ranks: int, counts_tokens: bool, ideal_s: float | None) -> None:
        """`ideal_s` is what one sample would take at one device's peak."""
        self._device, self._ranks, self._counts_tokens, self._ideal_s = device, ranks, counts_tokens, ideal_s
        self.window, self._steady, self._windows = Window(), Window(), 0
        self._since = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._stop_clock()
        yield
        self._since = time.perf_counter()

    def close_window(self) -> dict[str, float]:
        self._stop_clock()
        window, self.window = self.window, Window()
        self._windows += 1
        if self._windows == 2:  # the first has warm-up and compilation in it
            self._steady = Window()
        self._steady.add(window)
        return self._rates(window)

    def overall(self) -> dict[str, float]:
        return self._rates(self._steady) if self._steady.steps else {}

    def peak_memory_mib(self) -> float:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)

    def _stop_clock(self) -> None:
        now = time.perf_counter()
        self.window.seconds += now - self._since
        self._since = now

    def _rates(self, window: Window) -> dict[str, float]:
        rates = {
            "perf/step_time_s": window.seconds / window.steps,
            "perf/samples_per_s": window.samples / window.seconds,
            "perf/data_wait_s": window.data_wait_s / window.steps,
            "perf/peak_memory_mib": self.peak_memory_mib(),
        }
        if self._counts_tokens:
            rates["perf/tokens_per_s"] = window.tokens / window.seconds
        if self._ideal_s:
            rates["perf/mfu"] = window.samples * self._ideal_s / self._ranks / window.seconds
        return rates
