"""Where a rank's time and memory go."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")


@dataclass
class Window:
    """Training alone: validation and saving are left out."""

    seconds: float = 0.0
    data_wait_s: float = 0.0
    steps: int = 0
    samples: int = 0
    tokens: float = 0

    def add(self, other: "Window") -> None:
        """Count another window into this one."""
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


class Meter:
    """Throughput, over windows of steps that end when one is logged."""

    def __init__(self, device: torch.device, ranks: int, counts_tokens: bool) -> None:
        self._device, self._ranks, self._counts_tokens = device, ranks, counts_tokens
        self._ideal_s: float | None = None
        self._window, self._steady, self._windows = Window(), Window(), 0
        self._since = time.perf_counter()
        self._is_paused = False

    def start(self, ideal_s: float | None) -> None:
        """Start the clock. `ideal_s` is what one sample would take at one device's peak, if that is known."""
        self._ideal_s, self._since = ideal_s, time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the block's time out of the window. Such blocks may nest."""
        was_paused = self._is_paused
        self._stop_clock()
        self._is_paused = True
        try:
            yield
        finally:
            self._since, self._is_paused = time.perf_counter(), was_paused

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        """The same endless batches, with the wait for each counted."""
        while True:
            started = time.perf_counter()
            batch = next(batches)
            self._window.data_wait_s += time.perf_counter() - started
            yield batch

    def count_step(self, samples: int, tokens: float) -> None:
        """Add a step to the window."""
        self._window.add(Window(steps=1, samples=samples, tokens=tokens))

    def close_window(self) -> dict[str, float]:
        """The rates of the present window. The next one starts."""
        self._stop_clock()
        window, self._window = self._window, Window()
        self._windows += 1
        if self._windows == 2:  # the first has warm-up and compilation in it
            self._steady = Window()
        self._steady.add(window)
        return self._rates(window)

    def overall(self) -> dict[str, float]:
        """The rates of all windows but the first."""
        return self._rates(self._steady) if self._steady.steps else {}

    def peak_memory_mib(self) -> float:
        """The most that this rank has held, on its GPU or else on the host."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)

    def _stop_clock(self) -> None:
        now = time.perf_counter()
        self._window.seconds += 0.0 if self._is_paused else now - self._since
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
