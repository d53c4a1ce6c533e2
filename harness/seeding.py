"""Seeds derived from the run's seed, and the state of the global random generators."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def derive(*parts: object) -> int:
    """A 64-bit seed that depends on all of `parts`, the same in every process and release."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def seed_all(seed: int, device: torch.device = CPU) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def capture(device: torch.device = CPU) -> dict[str, torch.Tensor]:
    """The generators' states as tensors, which a checkpoint can hold without pickling."""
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
    """Set the generators to a state from `capture`."""
    torch.set_rng_state(state["torch"])
    *words, has_gauss, gauss = state["python"].tolist()
    random.setstate((3, tuple(map(int, words)), gauss if has_gauss else None))
    *keys, position, has_gauss, gauss = state["numpy"].tolist()
    np.random.set_state(("MT19937", np.array(keys, np.uint32), int(position), int(has_gauss), gauss))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def snapshot(device: torch.device = CPU) -> Callable[[], None]:
    """A function that puts the generators back as they are now. Cheap enough for every batch, unlike `capture`."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def put_back() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if cuda is not None:
            torch.cuda.set_rng_state(cuda, device)

    return put_back


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Undo whatever the block draws or seeds."""
    put_back = snapshot(device)
    try:
        yield
    finally:
        put_back()
