"""Resolves `engine=auto` and `trainer.micro_batch_size=auto` to the fastest choice that fits in memory.

Nothing is tried on the device. Each candidate is judged by `memory_estimate`, which `harness plan` also uses.
"""

import bisect
from dataclasses import replace
from functools import cache

import psutil
import torch

from harness.checkpoint.format.manifest import Manifest
from harness.config.schema import Config, EngineConfig
from harness.data.loading.order import micro_batch_count
from harness.distributed.world import World
from harness.engines import support
from harness.errors import Refusal
from harness.liveness import heartbeat
from harness.planning import memory_estimate
from harness.planning.memory_estimate import MemoryEstimate, Workload


def is_requested(config: Config) -> bool:
    """Return whether `config` leaves the engine or the micro-batch size to be chosen automatically."""
    return config.engine.name == "auto" or config.trainer.auto_micro_batch


def memory_budget(memory_gib: float | None, world: World) -> float:
    """Collective. Return the bytes that tensors may take on the rank of `world` that has the least memory.

    `memory_gib` is `trainer.memory_gib`, which overrides the device's size. The budget is based on the total memory and
    not on the free memory, so that a repeated run makes the same choice.
    """
    on_gpu = world.device.type == "cuda"
    if memory_gib:
        total = memory_gib * 2**30
    elif on_gpu:
        total = torch.cuda.get_device_properties(world.device).total_memory
    else:
        # Half of the host's memory is left for data loading, checkpoint saves and the system.
        total = psutil.virtual_memory().total / 2 / world.local_size
    return min(world.gather(memory_estimate.usable_memory(total, on_gpu)))


def choose(config: Config, work: Workload, room: float, stored: Manifest | None) -> tuple[Config, str]:
    """Choose the engine and the micro-batch size, where the config leaves them open.

    Engines are tried in order of increasing communication, each with the largest micro-batch that fits. The first one
    that fits is chosen, unless it needs more than twice as many micro-batches as the engine with the least memory use.

    Args:
        config: The job's config.
        work: What is to be trained.
        room: The bytes that tensors may take on each rank.
        stored: The manifest of the checkpoint that is resumed, if any. The choice of the earlier run is kept if it
            fits, since dropout and BatchNorm give different results with a different micro-batch size.

    Returns:
        The config with the choices filled in, and a sentence that tells the user what was chosen and why.

    Raises:
        Refusal: No choice fits, or the model's memory cannot be estimated.
    """
    local_batch = -(-max(config.trainer.batch_sizes.all) * config.engine.tp_size * config.engine.cp_size // work.ranks)
    engines = support.candidates(config.engine, work.ranks)
    leanest = len(engines) - 1
    sizes = [config.trainer.micro_batch_size]
    # The sizes are in descending order. None stands for a rank's whole batch in one micro-batch.
    if config.trainer.auto_micro_batch:
        sizes = [None, *sorted({-(-local_batch // passes) for passes in range(2, local_batch + 1)}, reverse=True)]

    # In these functions, `engine` is an index into `engines`.
    def with_choice(engine: int, size: int | None) -> Config:
        trainer = replace(config.trainer, micro_batch_size=size, auto_micro_batch=False)
        return replace(config, engine=engines[engine], trainer=trainer)

    @cache
    def estimate(engine: int, size: int | None) -> MemoryEstimate:
        heartbeat()
        try:
            return memory_estimate.estimate(with_choice(engine, size), work)
        except Refusal as error:
            cause = f"auto cannot choose, as {error.cause}"
            raise Refusal(cause, "Name the engine and the micro-batch size.") from None

    def first_fit(engine: int) -> int:
        """Return the index of the largest size that fits, or `len(sizes)` if none does."""
        if estimate(engine, sizes[0]).peak <= room:  # Usually the largest size fits, and one estimate is enough.
            return 0
        return bisect.bisect(sizes, False, 1, key=lambda size: estimate(engine, size).peak <= room)

    def result(engine: int, size: int | None, reason: str) -> tuple[Config, str]:
        chosen = engines[engine]
        name = chosen.name if chosen.sharding == "full" else f"{chosen.name} with {chosen.sharding}"
        samples = min(size or local_batch, local_batch)
        passes = f"{micro_batch_count(local_batch, size)} pass(es) of up to {samples} samples"
        return with_choice(engine, size), f"auto chose {name}, and {passes}: {reason}"

    if len(engines) == len(sizes) == 1:
        return result(0, sizes[0], "there is nothing else to choose from")
    earlier = _earlier_choice(stored, engines, sizes, work.ranks)
    if earlier and estimate(*earlier).peak <= room:
        return result(*earlier, "as the run had")
    for engine in range(len(engines)):
        if (index := first_fit(engine)) == len(sizes):
            continue
        size = sizes[index]
        passes = micro_batch_count(local_batch, size)
        if passes <= 2 or passes <= 2 * micro_batch_count(local_batch, sizes[min(index, first_fit(leanest))]):
            peak = estimate(engine, size).peak
            return result(engine, size, f"about {peak / 2**30:.3g} GiB of tensors, of {room / 2**30:.3g}")
    smallest = estimate(leanest, sizes[-1])
    raise Refusal(
        f"no choice fits: the smallest needs about {smallest.peak / 2**30:.3g} GiB for tensors on each rank, and there "
        f"is room for {max(0, room) / 2**30:.3g}.",
        smallest.advice,
    )


def _earlier_choice(
    stored: Manifest | None, engines: list[EngineConfig], sizes: list[int | None], ranks: int
) -> tuple[int, int | None] | None:
    """Return the index in `engines` and the micro-batch size that the resumed run used.

    The result is None if that run had a different number of ranks, or if its choice is not among the candidates.
    """
    if not (stored and stored["world_size"] == ranks and "config" in stored):
        return None
    earlier, size = stored["config"]["engine"], stored["config"]["trainer"]["micro_batch_size"]
    for index, engine in enumerate(engines):
        if (engine.name, engine.sharding) == (earlier["name"], earlier["sharding"]) and size in sizes:
            return index, size
    return None
