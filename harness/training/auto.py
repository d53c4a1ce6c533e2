"""`engine=auto` and `trainer.micro_batch_size=auto`: the fastest choice that fits, by `harness plan`'s estimate."""

import bisect
from dataclasses import replace
from functools import cache

import psutil
import torch

from harness.checkpoint.manifest import Manifest
from harness.config.schema import Config, EngineConfig
from harness.data.loading.order import micro_batch_count
from harness.distributed.failure import MEMORY_ADVICE
from harness.distributed.world import World
from harness.errors import Refusal
from harness.pulse import heartbeat
from harness.training import footprint
from harness.training.footprint import Workload


def is_wanted(config: Config) -> bool:
    """Whether either is auto."""
    return config.engine.name == "auto" or config.trainer.auto_micro_batch


def room_of(config: Config, world: World) -> float:
    """Collective. The bytes for tensors on the rank that has fewest. It goes by the whole memory, so as to repeat."""
    on_gpu = world.device.type == "cuda"
    if config.trainer.memory_gib:
        total = config.trainer.memory_gib * 2**30
    elif on_gpu:
        total = torch.cuda.get_device_properties(world.device).total_memory
    else:
        total = psutil.virtual_memory().total / 2 / world.local_size  # half is left to data, saves and the system
    return min(world.gather(footprint.room_in(total, on_gpu)))


def choose(config: Config, work: Workload, room: float, stored: Manifest | None) -> tuple[Config, str]:
    """The config with both settled, and a sentence that says so.

    An engine that sends less is taken unless it needs over twice the micro-batches of the most frugal one.
    """
    share, trainer = -(-config.trainer.batch_size // work.ranks), config.trainer
    engines = _engines(config.engine, work.ranks)
    sizes = [trainer.micro_batch_size]
    if trainer.auto_micro_batch:
        sizes = [None, *sorted({-(-share // passes) for passes in range(2, share + 1)}, reverse=True)]

    def settled(engine: int, size: int | None) -> Config:
        own = replace(trainer, micro_batch_size=size, auto_micro_batch=False)
        return replace(config, engine=engines[engine], trainer=own)

    @cache
    def peak(engine: int, size: int | None) -> float:
        heartbeat()
        try:
            return footprint.estimate(settled(engine, size), work).peak
        except Refusal as error:
            raise Refusal(
                f"auto cannot choose, as {error.cause}", "Name the engine and the micro-batch size."
            ) from None

    def largest(engine: int) -> int:
        """The place of the largest size that fits; past the end, if none does."""
        return (
            0
            if peak(engine, sizes[0]) <= room
            else bisect.bisect(sizes, False, 1, key=lambda it: peak(engine, it) <= room)
        )

    def outcome(engine: int, size: int | None, why: str) -> tuple[Config, str]:
        name = engines[engine].name + (
            "" if engines[engine].sharding == "full" else f" with {engines[engine].sharding}"
        )
        passes = f"{micro_batch_count(share, size)} pass(es) of up to {min(size or share, share)} samples"
        return settled(engine, size), f"auto chose {name}, and {passes}: {why}"

    if len(engines) == len(sizes) == 1:
        return outcome(0, sizes[0], "there is nothing else to choose from")
    before = _earlier_choice(stored, engines, sizes, work.ranks)  # dropout and BatchNorm follow the micro-batches
    if before and peak(*before) <= room:
        return outcome(*before, "as the run had")
    for engine in range(len(engines)):
        if (place := largest(engine)) < len(sizes):
            passes = micro_batch_count(share, sizes[place])
            fewest = passes if passes <= 2 else micro_batch_count(share, sizes[min(place, largest(len(engines) - 1))])
            if passes <= 2 * fewest:
                sizes_in_gib = f"about {peak(engine, sizes[place]) / 2**30:.3g} GiB of tensors, of {room / 2**30:.3g}"
                return outcome(engine, sizes[place], sizes_in_gib)
    raise Refusal(
        f"no choice fits: the smallest needs about {peak(len(engines) - 1, sizes[-1]) / 2**30:.3g} GiB for tensors on "
        f"each rank, and there is room for {max(0, room) / 2**30:.3g}.",
        MEMORY_ADVICE,
    )


def _engines(given: EngineConfig, ranks: int) -> list[EngineConfig]:
    """From the one that sends least to the one that holds least."""
    if given.name != "auto":
        return [given]
    sharded = replace(given, name="fsdp2")
    if given.sharding != "full" or given.cpu_offload:  # the user has asked for shards
        return [sharded]
    plain = replace(given, name="ddp")
    return [plain] if ranks == 1 else [plain, replace(sharded, sharding="grad_op"), sharded]


def _earlier_choice(
    stored: Manifest | None, engines: list[EngineConfig], sizes: list[int | None], ranks: int
) -> tuple[int, int | None] | None:
    if not (stored and stored["world_size"] == ranks and "config" in stored):
        return None
    engine, size = stored["config"]["engine"], stored["config"]["trainer"]["micro_batch_size"]
    places = [at for at, it in enumerate(engines) if (it.name, it.sharding) == (engine["name"], engine["sharding"])]
    return (places[0], size) if places and size in sizes else None
