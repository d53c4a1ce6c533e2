"""Derives seeds from the run's seed, and saves and restores the global generators of torch, NumPy and Python."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive(*parts: object) -> int:
    """Return a 64-bit seed that depends on all of `parts`, and is the same in every process and release."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def seed_all(seed: int, device: torch.device = CPU, others: Iterable[Any] = ()) -> None:
    """Seed the global generators of torch, NumPy and Python with `seed`, and also CUDA's if `device` is a GPU.

    `others` are further generator objects of torch, NumPy or Python. Each gets a different seed that is derived from
    `seed`.
    """
    for number, generator in enumerate(others):
        derived = derive(seed, number) % 2**32
        if isinstance(generator, torch.Generator):
            generator.manual_seed(derived)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(derived).state
        else:
            generator.seed(derived)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def capture(device: torch.device = CPU) -> dict[str, torch.Tensor]:
    """Return the states of the global generators as tensors, which a checkpoint can hold without pickling.

    If `device` is a GPU, its generator is included.
    """
    _, words, gauss = random.getstate()
    _, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "python": torch.tensor([*words, gauss is not None, gauss or 0.0], dtype=torch.float64),
        "numpy": torch.from_numpy(np.concatenate([np.asarray(keys, np.float64), np.asarray(rest, np.float64)])),
    }
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore(state: dict[str, torch.Tensor], device: torch.device = CPU) -> None:
    """Set the global generators, including that of `device`, to a `state` that `capture` returned."""
    torch.set_rng_state(state["torch"])
    *words, has_gauss, gauss = state["python"].tolist()
    random.setstate((3, tuple(map(int, words)), gauss if has_gauss else None))
    *keys, position, has_gauss, gauss = state["numpy"].tolist()
    np.random.set_state(("MT19937", np.array(keys, np.uint32), int(position), int(has_gauss), gauss))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def snapshot(device: torch.device = CPU) -> Callable[[], None]:
    """Return a function that resets the global generators, including that of `device`, to their present state.

    Unlike `capture`, this is cheap enough to call for every batch.
    """
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def reset() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if cuda is not None:
            torch.cuda.set_rng_state(cuda, device)

    return reset


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Restore the global generators, including that of `device`, when the block ends."""
    reset = snapshot(device)
    try:
        yield
    finally:
        reset()


@contextmanager
def tracking_use(device: torch.device = CPU) -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether any global generator has been used since the block began.

    If `device` is a GPU, its generator counts too.
    """
    before = capture(device)
    yield lambda: not all(map(torch.equal, before.values(), capture(device).values()))
