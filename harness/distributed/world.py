"""`World`: this rank's place in the job, and the collective calls that the harness itself makes."""

import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from harness import liveness
from harness.config.schema import EngineConfig, LaunchConfig
from harness.distributed.cpu import local_pipes, shared_memory
from harness.distributed.mesh import Mesh, ParallelDims
from harness.distributed.negotiation import Negotiator
from harness.distributed.stopping import StopPoints
from harness.distributed.store import StoreClient
from harness.distributed.watchdog import gpu, notices, stacks
from harness.errors import HarnessError, Refusal

T = TypeVar("T")
_PIPE_DTYPES = (torch.float32, torch.float64)  # the types that are summed through pipes, with NumPy

_current: "World | None" = None


@dataclass(frozen=True)
class World:
    """The ranks of a job, as one of them sees them.

    Attributes:
        rank: This rank's number in the job.
        size: The number of ranks in the job.
        local_rank: This rank's number on its machine.
        local_size: The number of ranks on this machine.
        device: The device that this rank computes on.
        store: This rank's client of the job's key-value store.
        negotiator: Makes the requests to the store and the pipes for `negotiate` and `checked_barrier`.
        stop_points: Lets all ranks stop at the same point of the training loop after a signal.
        launch: The config's `launch` section.
        peers: The number of consecutive ranks that work on the same samples. It is 1 without tensor or context
            parallelism.
        attempt: How often the job has been restarted.
        notes: Remarks on the placement of the ranks, which are printed at the start.
        pipes: Named pipes between all ranks. None if the ranks span machines, or if `local_pipes.connect` made none.
        exit_callbacks: Functions that `run` calls, in reverse order, when the job's function has returned.
    """

    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    store: StoreClient
    negotiator: Negotiator
    stop_points: StopPoints
    launch: LaunchConfig
    peers: int = 1
    attempt: int = 0
    notes: list[str] = field(default_factory=list)
    pipes: local_pipes.Pipes | None = None
    exit_callbacks: list[Callable[[], None]] = field(default_factory=list)
    _meshes: dict[ParallelDims, Mesh] = field(default_factory=dict)

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes the run's files."""
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        """This rank's position along the data-parallel dimensions, which decides its part of each batch."""
        return self.rank // self.peers

    @property
    def data_size(self) -> int:
        """The number of data-parallel ranks, among which each batch is divided."""
        return self.size // self.peers

    @property
    def is_data_leader(self) -> bool:
        """Whether this is the first of the ranks that have the same samples. Only that rank counts the samples."""
        return self.rank % self.peers == 0

    def mesh(self, dims: ParallelDims) -> Mesh:
        """Collective on the first call. Return the mesh with the sizes `dims`."""
        if dims not in self._meshes:
            self._meshes[dims] = Mesh(dims, self.device.type)
        return self._meshes[dims]

    def for_engine(self, config: EngineConfig) -> "World":
        """Return this world with the `peers` that `config`, the `engine` section, asks for."""
        peers = config.tp_size * config.cp_size
        return self if peers == self.peers else replace(self, peers=peers)

    def had_same_ranks(self, manifest: Mapping[str, Any]) -> bool:
        """Return whether the job that wrote a checkpoint's `manifest` had the same `size` and `peers` as this job."""
        return (manifest["world_size"], manifest.get("peers", 1)) == (self.size, self.peers)

    def checked_barrier(self, action: str) -> None:
        """Collective. Wait until all ranks have arrived here, and check that they have all come for the same `action`.

        The ranks wait at the store and not in the process group, so a rank that went elsewhere causes no mismatched
        collective call. Each rank also posts its `action` to the store, and the supervising processes relay it to all
        ranks. Each rank's heartbeat thread compares the relayed action with what its own rank went to do at the same
        point. If the two differ, the thread ends the job with an error that names both actions.

        `action`, such as "finish saving", completes the sentence "rank 1 went to ...".
        """
        number = liveness.announce(action)
        if self.size > 1:
            self.store.post(notices.BARRIER, notices.Barrier(number, action, self.rank, stacks.users_line()))
            self.negotiator.barrier(f"barrier/{number}/{action}")

    def negotiate(self, action: str, value: T, usual: T | None = None) -> list[T]:
        """Collective. Return the distinct values among all ranks' `value`, in the same order on every rank.

        The values travel through pipes and the store, so no rank waits for its GPU. `usual` is the value that the ranks
        are expected to have. If all ranks do have it, the call is cheap: it costs a few requests to the store for each
        machine, and none in a job on one machine. `action` names the operation, as in `checked_barrier`.
        """
        number = liveness.announce(action)
        return [value] if self.size == 1 else self.negotiator.negotiate(number, value, usual)

    def gather(self, value: T) -> list[T]:
        """Collective. Return every rank's `value`, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def gather_to_main(self, value: T) -> list[T]:
        """Collective. Return every rank's `value` on rank 0, and an empty list on the other ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values or None)
        return values

    def gather_over_data(self, value: T, to_all: bool = True) -> list[T]:
        """Collective. Return each data-parallel rank's `value`: on every rank if `to_all`, else on rank 0 alone."""
        return (self.gather(value) if to_all else self.gather_to_main(value))[:: self.peers]

    def broadcast_from_main(self, compute: Callable[[], T]) -> T:
        """Collective. Call `compute` on rank 0 alone, and return its result on all ranks.

        Raises:
            Refusal: `compute` has raised a Refusal, which is then raised on all ranks.
        """
        try:
            outcome: Any = (compute() if self.is_main else None), None
        except Refusal as error:
            outcome = None, error
        result, refusal = self.broadcast(outcome, 0)
        if refusal is not None:
            raise refusal
        return result

    def broadcast(self, value: T, source: int) -> T:
        """Collective. Return the `value` that the rank `source` passed."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source)
        return box[0]

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        """Collective. Replace the contiguous `tensor` with its sum over all ranks."""
        if self.size == 1 or not tensor.numel():
            return
        # Small tensors go through the pipes. gloo is slower for them, since each message wakes two more threads.
        if self.pipes and tensor.is_cpu and tensor.dtype in _PIPE_DTYPES and tensor.nbytes <= local_pipes.MAX_BYTES:
            values = tensor.detach().numpy()
            joined = _joined(self.pipes.exchange(values.tobytes()))
            with np.errstate(all="ignore"):  # a loss may be infinite
                values.flat[:] = np.frombuffer(joined, values.dtype).reshape(self.size, -1).sum(0)
        elif tensor.is_cpu and self.size == self.local_size and tensor.numel() > 2**16:
            shared_memory.all_reduce(tensor.view(-1))
        else:
            gpu.mark()
            dist.all_reduce(tensor)

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        """Collective. Return the sum of each of `values` over all ranks. On CUDA, this waits for the GPU."""
        if self.size == 1:
            return [float(value) for value in values]
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        self.all_reduce_(totals)
        return totals.tolist()

    def sum_over_data(self, values: Sequence[float]) -> list[float]:
        """Collective. Return the sum of each of `values` over the data-parallel ranks, counting each sample once."""
        return self.all_reduce_sum(values if self.is_data_leader else [0.0] * len(values))

    def begin_sum_over_data(self, value: float) -> Callable[[], torch.Tensor | float]:
        """Collective. Start summing `value` over the data-parallel ranks, and return a function that gives the sum.

        Neither this method nor the returned function makes the host wait for its GPU.
        """
        local = float(value) if self.is_data_leader else 0.0
        if self.size == 1:
            return lambda: local
        if (pipes := self.pipes) and self.device.type == "cpu":
            messages = pipes.begin(array.array("d", [local]).tobytes())

            def from_pipes() -> float:
                pipes.finish()
                return sum(array.array("d", _joined(messages)))

            return from_pipes
        total = torch.full((), local, device=self.device)
        gpu.mark()
        work = dist.all_reduce(total, async_op=True)

        @liveness.waits_for_ranks
        def from_process_group() -> torch.Tensor:
            work.wait()
            return total

        return from_process_group

    def begin_sum_for_host(self, value: float) -> Callable[[], float]:
        """Collective. Start summing `value` over the data-parallel ranks in fp64. Return a function that gives the sum.

        The returned function waits for the sum, but not for any GPU work that is queued after this call.
        """
        if self.size == 1 or self.device.type == "cpu":
            result = self.sum_over_data([value])[0]
            return lambda: result
        total = torch.full((), value if self.is_data_leader else 0.0, dtype=torch.float64, device=self.device)
        self.all_reduce_(total)
        on_host, copied = total.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

        @cache
        @liveness.waits_for_ranks
        def read() -> float:
            copied.synchronize()
            return on_host.item()

        return read

    @contextmanager
    def main_first(self, action: str) -> Iterator[None]:
        """Collective. Run the block on rank 0, then on the first rank of each other machine, then on all the rest.

        A download or a cache is therefore made only once, whether or not the machines share its folder. `action` names
        the work, as in `checked_barrier`.
        """
        turn = 1 if self.local_rank == 0 else 2
        if self.is_main:
            turn = 0
        for _ in range(turn):
            self.checked_barrier(action)
        yield
        for _ in range(2 - turn):
            self.checked_barrier(action)

    def run(self, function: Callable[[], T]) -> T:
        """Collective. Call `function` and then the `exit_callbacks`, and return the function's result.

        During those calls, `current_world` returns this world.
        """
        global _current
        _current = self
        try:
            result = function()
            while self.exit_callbacks:
                self.exit_callbacks.pop()()
        finally:
            _current = None
        self.checked_barrier("finish")
        return result


def _joined(messages: list[bytes]) -> bytes:
    """Concatenate the ranks' messages. Raise if their lengths differ, since the ranks then made different calls."""
    if len(set(map(len, messages))) > 1:
        raise HarnessError("the ranks are out of step.", "Have every rank make the same calls of the Trainer.")
    return b"".join(messages)


def current_world() -> World:
    """Return the world of the rank that this code runs in. Refuse a call from outside a job."""
    if _current is None:
        raise Refusal("a Trainer needs ranks.", "Make it inside a function that harness.launch calls.")
    return _current


def world_if_any() -> World | None:
    """Return the world of the rank that this code runs in, or None outside a job."""
    return _current
