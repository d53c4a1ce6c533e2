"""Finds a mesh for a job that does not fit in memory as it is configured, so that `harness plan` can suggest it.

A *mesh* here is a choice of the sizes of tensor, context and expert parallelism.
"""

from collections.abc import Iterator
from dataclasses import replace

from harness.config.schema import Config
from harness.engines import support
from harness.errors import Refusal
from harness.parallel.expert import experts_of
from harness.planning import costs, memory_estimate
from harness.planning.memory_estimate import RANKS_PER_MACHINE, MemoryEstimate, Workload


def cheapest_fitting(config: Config, work: Workload, room: float, micro_batch: int) -> MemoryEstimate | None:
    """Return the estimate for the mesh that fits and has the least traffic, or None if no mesh fits.

    Tensor parallelism stays inside a machine. A mixture of experts is tried without expert parallelism, and with as
    much as the ranks allow.

    Args:
        config: The job's config.
        work: The model and the job that are to be estimated.
        room: The bytes that tensors may take on each rank.
        micro_batch: The number of samples in the job's micro-batch. If no mesh fits with that number, the search is
            repeated with one sample.
    """
    counts = [module.num_experts for module in experts_of(costs.skeleton(work.build_model, config.seed))]
    most_ep = max(size for size in _divisors(work.ranks) if size == 1 or (counts and not any(n % size for n in counts)))
    for samples in dict.fromkeys([micro_batch, 1]):
        fitting: list[MemoryEstimate] = []
        for tp_size in (size for size in _divisors(work.ranks) if size <= RANKS_PER_MACHINE):
            for ep_size in dict.fromkeys([1, most_ep]):
                engine = replace(support.for_split_weights(config.engine), tp_size=tp_size, ep_size=ep_size)
                trainer = replace(config.trainer, micro_batch_size=samples, auto_micro_batch=False)
                fitting += _least_cp(replace(config, engine=engine, trainer=trainer), work, room)
        if fitting:
            return min(fitting, key=lambda estimate: estimate.traffic)
    return None


def _least_cp(config: Config, work: Workload, room: float) -> Iterator[MemoryEstimate]:
    """Yield the estimate for the smallest `cp_size` that fits, if there is one. A larger size has more traffic."""
    last = None
    for size in _divisors(work.ranks // config.engine.tp_size):
        # An estimate takes seconds, so first extrapolate from the last one. At best, activations shrink in proportion
        # to `cp_size`. Skip this size if the job would not fit even then.
        if last and last.peak - last.memory["activations"] * (1 - last.engine.cp_size / size) > room:
            continue
        try:
            last = memory_estimate.estimate(replace(config, engine=replace(config.engine, cp_size=size)), work)
        except Refusal:  # The model cannot be divided in this way.
            if size == 1:
                return
            continue
        if last.peak <= room:
            yield last
            return


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
