"""Measures a rank's training throughput and peak memory, which are logged as the `perf/` metrics."""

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
    """Totals over consecutive training steps. The time for validation and saving is left out."""

    steps: int = 0
    samples: int = 0
    tokens: float = 0
    elements: float = 0  # the number of values in the samples' tensors, padding included
    squared_elements: float = 0  # the sum of n**2 over the samples, where n is a sample's number of values
    seconds: float = 0.0
    data_wait_s: float = 0.0

    def add(self, other: "Window") -> None:
        """Add the totals of `other` to this window's."""
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


class Meter:
    """Measures throughput over *windows*. A window is the steps from one logged step to the next.

    Args:
        device: The rank's device, whose peak memory is reported.
        ranks: The number of ranks that share the work, for the model FLOPs utilisation (MFU).
        counts_tokens: Whether to report tokens per second too.
    """

    def __init__(self, device: torch.device, ranks: int, counts_tokens: bool) -> None:
        self._device, self._ranks, self._counts_tokens = device, ranks, counts_tokens
        self._window = Window()
        self._steady = Window()  # the sum of the closed windows, which `overall` reports
        self._closed_windows = 0
        self._is_paused = False
        self.start(None)

    def start(self, ideal_s: list[float] | None) -> None:
        """Start the clock.

        `ideal_s` is `[a, b, c]` if a sample of n elements would take `a + b * n + c * n**2` seconds at the device's
        peak speed. A shorter list lacks the higher terms. It comes from `ideal_seconds` in planning/costs.py. If it is
        None, the MFU is not reported.
        """
        self._ideal_s = ideal_s
        self._clock_read_at = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time inside the block out of the window. Such blocks may be nested."""
        self._read_clock()
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._read_clock()
            self._is_paused = was_paused

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        """Yield from the endless iterator `batches`, and count the wait for each batch as time spent on data."""
        while True:
            started = time.perf_counter()
            batch = next(batches)
            self._window.data_wait_s += time.perf_counter() - started
            yield batch

    def count_step(self, samples: int, tokens: float, elements: float, squared_elements: float) -> None:
        """Add a step with its `samples`, `tokens`, `elements` and `squared_elements`, as `Window` defines them."""
        self._window.add(Window(1, samples, tokens, elements, squared_elements))

    def close_window(self) -> dict[str, float]:
        """Return the `perf/` metrics of the present window, and start the next window."""
        self._read_clock()
        window, self._window = self._window, Window()
        self._closed_windows += 1
        if self._closed_windows == 2:  # Drop the first window, which includes warm-up and compilation.
            self._steady = Window()
        self._steady.add(window)
        return self._metrics(window)

    def overall(self) -> dict[str, float]:
        """Return the `perf/` metrics over all closed windows. The first window is left out if there are others."""
        return self._metrics(self._steady) if self._steady.steps else {}

    def peak_memory_mib(self) -> float:
        """Return the most memory that this rank has held: on its GPU if it has one, and otherwise on the host."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        # macOS gives bytes, and Linux KiB.
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)

    def _read_clock(self) -> None:
        """Add the time since the last reading to the window, unless the meter is paused."""
        now = time.perf_counter()
        if not self._is_paused:
            self._window.seconds += now - self._clock_read_at
        self._clock_read_at = now

    def _metrics(self, window: Window) -> dict[str, float]:
        metrics = {
            "perf/step_time_s": window.seconds / window.steps,
            "perf/samples_per_s": window.samples / window.seconds,
            "perf/data_wait_s": window.data_wait_s / window.steps,
            "perf/peak_memory_mib": self.peak_memory_mib(),
        }
        if self._counts_tokens:
            metrics["perf/tokens_per_s"] = window.tokens / window.seconds
        if self._ideal_s:
            terms = zip(self._ideal_s, (window.samples, window.elements, window.squared_elements), strict=False)
            metrics["perf/mfu"] = sum(factor * total for factor, total in terms) / self._ranks / window.seconds
        return metrics
