"""This rank's place in the job, and the collective calls that the harness itself makes."""

import array
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from harness import pulse
from harness.compat import cpu_collectives, local_pipes
from harness.config.schema import LaunchConfig
from harness.distributed.mesh import Mesh, ParallelDims
from harness.distributed.polling import Poller
from harness.distributed.stopping import StopPoints
from harness.distributed.store import StoreClient
from harness.distributed.watchdog import gpu, notices, stacks
from harness.errors import HarnessError, Refusal

T = TypeVar("T")
_IN_NUMPY = (torch.float32, torch.float64)

_current: "World | None" = None


@dataclass(frozen=True)
class World:
    """The ranks of a job, as one of them sees them."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    store: StoreClient
    poller: Poller
    stop_points: StopPoints
    launch: LaunchConfig
    tp_size: int = 1  # how many neighbouring ranks work on the same samples
    attempt: int = 0  # how often the job was restarted
    notes: list[str] = field(default_factory=list)  # about the placement, for the start-up lines
    pipes: local_pipes.Pipes | None = None  # between the ranks, if they are all on one machine
    finishers: list[Callable[[], None]] = field(default_factory=list)  # run, last first, when the job's function ends
    _meshes: dict[ParallelDims, Mesh] = field(default_factory=dict)
    _passed_barriers: list[str] = field(default_factory=list)  # the key of the last one

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes the run's files."""
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        """Which share of each batch this rank takes: its position along the data-parallel dimensions."""
        return self.rank // self.tp_size

    @property
    def data_size(self) -> int:
        """How many shares each batch is divided into."""
        return self.size // self.tp_size

    @property
    def is_data_leader(self) -> bool:
        """Whether this is the first of the ranks that have the same samples, and so the one that counts them."""
        return self.rank % self.tp_size == 0

    def mesh(self, shard_size: int) -> Mesh:
        """Collective, the first time. The mesh on which groups of `shard_size` data-parallel ranks shard a model."""
        dims = ParallelDims(self.data_size // shard_size, shard_size, self.tp_size)
        if dims not in self._meshes:
            self._meshes[dims] = Mesh(dims, self.device.type)
        return self._meshes[dims]

    def checked_barrier(self, action: str) -> None:
        """Collective. Wait for all ranks to announce the same action, without touching the process group.

        A rank that went elsewhere sees the notice on its next heartbeat, and ends the job with both actions named.
        """
        number = pulse.announce(action)
        if self.size == 1:
            return
        key, stack = f"barrier/{number}/{action}", stacks.of_frame(inspect.currentframe())
        self.store.post(notices.BARRIER, notices.Barrier(number, action, self.rank, stacks.user_frames(stack)[-1]))
        if self.store.count(key) == self.size:
            self.store.post(key + "/all", True)
            for old in self._passed_barriers:  # every rank has left that one, since all have reached this one
                self.store.delete(old)
                self.store.delete(old + "/all")
        else:
            self.store.wait_for(key + "/all")
        self._passed_barriers[:] = [key]

    def poll(self, action: str, value: T, usual: T | None = None) -> list[T]:
        """Collective. The different values among those of all ranks, in one order. No rank waits for its device.

        If all ranks have the `usual` value, it costs the store a few requests for each machine, and none if there is
        only one machine.
        """
        number = pulse.announce(action)
        return [value] if self.size == 1 else self.poller.poll(number, value, usual)

    def gather(self, value: T) -> list[T]:
        """Collective. Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def gather_to_main(self, value: T) -> list[T]:
        """Collective. Every rank's value on rank 0; an empty list elsewhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values or None)
        return values

    def gather_over_data(self, value: T, to_all: bool = True) -> list[T]:
        """Collective. One value for each share of the batch; on every rank, or else on rank 0 alone."""
        return (self.gather(value) if to_all else self.gather_to_main(value))[:: self.tp_size]

    def broadcast_from_main(self, compute: Callable[[], T]) -> T:
        """Collective. Call `compute` on rank 0 alone, and give all ranks its result. All raise its Refusal."""
        box: list[Any] = [None, None]
        try:
            box[0] = compute() if self.is_main else None
        except Refusal as refusal:
            box[1] = refusal
        box = self.broadcast(box, 0)
        if box[1] is not None:
            raise box[1]
        return box[0]

    def broadcast(self, value: T, source: int) -> T:
        """Collective. The value that the rank `source` has given."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source)
        return box[0]

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        """Collective. Replace a contiguous tensor with its sum over all ranks."""
        if self.size == 1 or not tensor.numel():
            return
        if self.pipes and tensor.is_cpu and tensor.dtype in _IN_NUMPY and tensor.nbytes <= local_pipes.LONGEST_MESSAGE:
            values = tensor.detach().numpy()
            joined = _joined(self.pipes.exchange(values.tobytes()))
            with np.errstate(all="ignore"):  # a loss may be infinite
                values.flat[:] = np.frombuffer(joined, values.dtype).reshape(self.size, -1).sum(0)
        elif tensor.is_cpu and self.size == self.local_size and tensor.numel() > 2**16:
            cpu_collectives.all_reduce(tensor.view(-1))  # through shared memory
        else:
            gpu.mark()
            dist.all_reduce(tensor)

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        """Collective. The sums over all ranks. On CUDA it waits for the device."""
        if self.size == 1:
            return [float(value) for value in values]
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        self.all_reduce_(totals)
        return totals.tolist()

    def sum_over_data(self, values: Sequence[float]) -> list[float]:
        """Collective. The same, with each share of the batch counted once."""
        return self.all_reduce_sum(values if self.is_data_leader else [0.0] * len(values))

    def begin_sum_over_data(self, value: float) -> Callable[[], torch.Tensor | float]:
        """Collective. Start that sum of one value, and return a function that gives it. No rank waits for its GPU."""
        own, pipes = float(value * self.is_data_leader), self.pipes
        if self.size == 1:
            return lambda: own
        if pipes and self.device.type == "cpu":
            messages = pipes.begin(array.array("d", [own]).tobytes())

            def from_pipes() -> float:
                pipes.finish()
                return sum(array.array("d", _joined(messages)))

            return from_pipes
        total = torch.full((), own, device=self.device)
        gpu.mark()
        adding = dist.all_reduce(total, async_op=True)

        @pulse.waits_for_ranks
        def from_process_group() -> torch.Tensor:
            adding.wait()
            return total

        return from_process_group

    @contextmanager
    def main_first(self, action: str) -> Iterator[None]:
        """Collective. Run the block on rank 0, then on each machine's first rank, then on the rest.

        So a download or a cache is made once, whether or not the machines share its folder.
        """
        turn = 0 if self.is_main else 1 if self.local_rank == 0 else 2
        for _ in range(turn):
            self.checked_barrier(action)
        yield
        for _ in range(2 - turn):
            self.checked_barrier(action)

    def run(self, function: Callable[[], T]) -> T:
        """Collective. Call the job's function with this as the current world, and then the finishers."""
        global _current
        _current = self
        try:
            result = function()
            while self.finishers:
                self.finishers.pop()()
        finally:
            _current = None
        self.checked_barrier("finish")
        return result


def _joined(messages: list[bytes]) -> bytes:
    if len(set(map(len, messages))) > 1:
        raise HarnessError("the ranks are out of step.", "Have every rank make the same calls of the Trainer.")
    return b"".join(messages)


def current_world() -> World:
    """The world of the rank that this code runs in."""
    if _current is None:
        raise Refusal("a Trainer needs ranks.", "Make it inside a function that harness.launch calls.")
    return _current


def world_if_any() -> World | None:
    """The same for code that also runs outside a job."""
    return _current
