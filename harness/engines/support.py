"""What each engine can do. The table in docs/engines.md is tested against this one."""

from dataclasses import dataclass
from typing import Any

from harness.config.schema import EngineConfig
from harness.errors import Refusal


@dataclass(frozen=True)
class Footprint:
    """What an engine holds besides its shards, in units' worth of memory. `harness plan` estimates from it."""

    gathers: bool = True  # false: full fp32 weights and gradients at all times, and nothing else
    gather_copies: float = 1.0  # extra copies of a unit's weights while it runs: prefetch and staging
    gradient_copies: float = 1.0  # extra fp32 copies of a unit's gradient while it is reduced


@dataclass(frozen=True)
class Support:
    """The options that one engine honours."""

    shardings: tuple[str, ...] = ("full", "grad_op", "hybrid")
    offloads: bool = True
    flattens: bool = False
    has_scaler: bool = False
    runs_natively: bool = False
    footprint: Footprint = Footprint()


ENGINES = {
    "fsdp2": Support(runs_natively=True, footprint=Footprint(gradient_copies=1.5)),
    "fsdp1": Support(flattens=True),
    "fairscale": Support(("full", "grad_op"), flattens=True, has_scaler=True, footprint=Footprint(gradient_copies=1.5)),
    "ddp": Support(("full",), offloads=False, runs_natively=True, footprint=Footprint(gathers=False)),
}


def check(config: EngineConfig) -> list[str]:
    """Refuse what the engine cannot do. Returns a note for each option that it accepts to no effect."""
    own = ENGINES["fsdp2" if config.name == "auto" else config.name]
    wanted = {
        f"engine.sharding={config.sharding}": lambda engine: config.sharding in engine.shardings,
        "engine.cpu_offload=true": lambda engine: engine.offloads or not config.cpu_offload,
        "engine.schedule=native": lambda engine: engine.runs_natively or config.schedule != "native",
    }
    able = [name for name, engine in ENGINES.items() if all(can(engine) for can in wanted.values())]
    for option, can in wanted.items():
        if not can(own):
            raise Refusal(f"engine={config.name} cannot do {option}.", f"Use engine={' or engine='.join(able)}.")
    if config.name == "fsdp1" and config.compile and config.flatten_parameters:
        raise Refusal(
            "engine=fsdp1 cannot do engine.compile with flatten_parameters=true: the compiler skips such modules.",
            "Use engine.flatten_parameters=false, engine=fsdp2 or engine=fairscale.",
        )
    if config.keep_matmuls and config.compile and config.activation_checkpointing:
        raise Refusal("engine.keep_matmuls cannot see into compiled code.", "Use engine.recompute_every instead.")
    notes = []
    if not config.activation_checkpointing and (config.keep_matmuls or config.recompute_every > 1):
        notes.append("engine.keep_matmuls and engine.recompute_every have no effect without activation_checkpointing")
    if config.flatten_parameters is not None and not own.flattens:
        notes.append(f"engine.flatten_parameters has no effect on {config.name}")
    if config.scaler != "torch" and not own.has_scaler:
        notes.append(f"engine.scaler has no effect on {config.name}, which uses torch's ShardedGradScaler")
    if config.shard_size is not None and config.sharding != "hybrid":
        notes.append("engine.shard_size has no effect without engine.sharding=hybrid")
    if config.name == "ddp" and config.wrap is not None and not (config.compile or config.activation_checkpointing):
        notes.append("engine.wrap has no effect on ddp without compile or activation_checkpointing")
    return notes


def not_carried_over(stored: dict[str, Any], name: str) -> list[str]:
    """Those of a run's engine options that it leaves behind when it moves to this engine, which cannot honour them."""
    new = ENGINES["fsdp2" if name == "auto" else name]
    honoured = {
        **dict.fromkeys(("sharding", "shard_size"), stored["sharding"] in new.shardings),
        "cpu_offload": new.offloads,
        "flatten_parameters": new.flattens and not (name == "fsdp1" and stored["compile"]),
        "scaler": new.has_scaler,
        "schedule": new.runs_natively,
    }
    return [option for option, is_honoured in honoured.items() if not is_honoured]


def idle_options(config: EngineConfig, device_type: str, is_one_group: bool) -> list[str]:
    """A note for each option that has no effect on these ranks."""
    notes = []
    if config.cpu_offload and device_type == "cpu":
        notes.append("engine.cpu_offload saves no memory on CPU ranks; its code path runs all the same")
    if config.sharding == "hybrid" and is_one_group:
        notes.append("engine.sharding=hybrid has no effect with one group of ranks; set engine.shard_size")
    return notes


def flattens(config: EngineConfig) -> bool:
    """The value of `flatten_parameters`, with null settled."""
    if config.flatten_parameters is None:
        return not (config.name == "fsdp1" and config.compile)
    return config.flatten_parameters


def shard_group_size(config: EngineConfig, world_size: int, local_size: int) -> int:
    """How many ranks together hold one copy of the model."""
    if config.name == "ddp":
        return 1
    if config.sharding != "hybrid" or world_size == 1:
        return world_size
    size = config.shard_size or local_size
    if size < 2 or world_size % size:
        raise Refusal(
            f"engine.sharding=hybrid needs groups of 2 or more ranks that divide all {world_size}, but a group would "
            f"have {size}.",
            "Set engine.shard_size, or use engine.sharding=full.",
        )
    return size
