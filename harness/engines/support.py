"""The options that each engine supports, and the checks of a config against them.

This module does not import torch. A test compares the table in docs/engines.md with `ENGINES`.
"""

from dataclasses import dataclass, replace
from typing import Any

from harness.config.schema import EngineConfig
from harness.errors import Refusal, listing


@dataclass(frozen=True)
class EngineFootprint:
    """The memory that an engine takes besides its shards, from which `harness plan` makes its estimate.

    Attributes:
        gathers: Whether the engine unshards units. Otherwise it holds only full fp32 weights and gradients.
        gather_copies: The extra copies of a unit's weights while the unit runs, for prefetching and staging.
        gradient_copies: The extra fp32 copies of a unit's gradient while the gradient is reduced.
    """

    gathers: bool = True
    gather_copies: float = 1.0
    gradient_copies: float = 1.0


@dataclass(frozen=True)
class EngineSupport:
    """The options that one engine supports.

    Attributes:
        shardings: The supported values of `engine.sharding`.
        offloads: Whether `engine.cpu_offload` is supported.
        flattens: Whether `engine.flatten_parameters` has an effect.
        has_scaler: Whether the library has a gradient scaler of its own, which `engine.scaler` can choose.
        runs_natively: Whether `engine.schedule=native` is supported.
        splits_weights: Whether `engine.tp_size` and `engine.ep_size` are supported.
        footprint: The engine's use of memory.
    """

    shardings: tuple[str, ...] = ("full", "grad_op", "hybrid")
    offloads: bool = True
    flattens: bool = False
    has_scaler: bool = False
    runs_natively: bool = False
    splits_weights: bool = False
    footprint: EngineFootprint = EngineFootprint()


ENGINES = {
    "fsdp2": EngineSupport(runs_natively=True, splits_weights=True, footprint=EngineFootprint(gradient_copies=1.5)),
    "fsdp1": EngineSupport(flattens=True),
    "fairscale": EngineSupport(
        ("full", "grad_op"), flattens=True, has_scaler=True, footprint=EngineFootprint(gradient_copies=1.5)
    ),
    "ddp": EngineSupport(("full",), offloads=False, runs_natively=True, footprint=EngineFootprint(gathers=False)),
}


def for_split_weights(config: EngineConfig) -> EngineConfig:
    """Return `config` with an engine and a schedule that support any `tp_size` and `ep_size`."""
    name: Any = next(name for name, engine in ENGINES.items() if engine.splits_weights)
    return replace(config, name=name, schedule="auto")


def candidates(given: EngineConfig, ranks: int) -> list[EngineConfig]:
    """Return the engine configs for `engine=auto` to try in order, in a job with this number of `ranks`.

    `given` is the `engine` section of the config. If it names an engine, it is the only candidate. Otherwise the first
    candidate communicates least, and the last one takes the least memory.
    """
    if given.name != "auto":
        return [given]
    fsdp2 = replace(given, name="fsdp2")
    if given.sharding != "full" or given.cpu_offload:  # These settings ask for a sharded engine.
        return [fsdp2]
    ddp = replace(given, name="ddp")
    if given.tp_size > 1 or given.ep_size > 1:
        return [replace(fsdp2, sharding="grad_op"), fsdp2]
    return [ddp] if ranks == 1 else [ddp, replace(fsdp2, sharding="grad_op"), fsdp2]


def native_only_options(config: EngineConfig, quantizes: bool) -> list[str]:
    """Return the names of the options in use that need `engine.schedule=native`.

    `config` is the `engine` section, and `quantizes` says whether `lora.quantize` is set.
    """
    options = {
        "tensor parallelism (engine.tp_size)": config.tp_size > 1,
        "expert parallelism (engine.ep_size)": config.ep_size > 1,
        "a 4-bit base (lora.quantize)": quantizes,
    }
    return [option for option, is_used in options.items() if is_used]


def check(config: EngineConfig, quantizes: bool = False) -> list[str]:
    """Refuse a `config` that its engine cannot run, and return a note for each option that has no effect.

    `quantizes` says whether `lora.quantize` is set.
    """
    chosen = ENGINES["fsdp2" if config.name == "auto" else config.name]
    requirements = {
        f"engine.sharding={config.sharding}": lambda engine: config.sharding in engine.shardings,
        "engine.cpu_offload=true": lambda engine: engine.offloads or not config.cpu_offload,
        "engine.schedule=native": lambda engine: engine.runs_natively or config.schedule != "native",
        **dict.fromkeys(native_only_options(config, quantizes), lambda engine: engine.runs_natively),
        **dict.fromkeys(native_only_options(config, False), lambda engine: engine.splits_weights),
    }
    capable = [name for name, engine in ENGINES.items() if all(is_met(engine) for is_met in requirements.values())]
    for option, is_met in requirements.items():
        if not is_met(chosen):
            raise Refusal(f"engine={config.name} cannot do {option}.", f"Use engine={' or engine='.join(capable)}.")
    if config.schedule == "on_demand" and (options := native_only_options(config, quantizes)):
        raise Refusal(f"engine.schedule=on_demand cannot do {options[0]}.", "Use engine.schedule=native.")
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
    if config.flatten_parameters is not None and not chosen.flattens:
        notes.append(f"engine.flatten_parameters has no effect on {config.name}")
    if config.scaler != "torch" and not chosen.has_scaler:
        notes.append(f"engine.scaler has no effect on {config.name}, which uses torch's ShardedGradScaler")
    if config.tp_plan and config.tp_size == 1:
        notes.append("engine.tp_plan has no effect without engine.tp_size")
    if config.shard_size is not None and config.sharding != "hybrid":
        notes.append("engine.shard_size has no effect without engine.sharding=hybrid")
    if config.name == "ddp" and config.wrap is not None and not (config.compile or config.activation_checkpointing):
        notes.append("engine.wrap has no effect on ddp without compile or activation_checkpointing")
    return notes


def options_to_drop(stored: dict[str, Any], name: str) -> list[str]:
    """Return the names of the `stored` engine options that a run must drop when it resumes on the engine `name`."""
    new = ENGINES["fsdp2" if name == "auto" else name]
    honoured = {
        **dict.fromkeys(("sharding", "shard_size"), stored["sharding"] in new.shardings),
        "cpu_offload": new.offloads,
        "flatten_parameters": new.flattens and not (name == "fsdp1" and stored["compile"]),
        "scaler": new.has_scaler,
        "schedule": new.runs_natively,
        **dict.fromkeys(("tp_size", "tp_plan", "ep_size"), new.splits_weights),
    }
    return [option for option, is_honoured in honoured.items() if not is_honoured]


def idle_options(config: EngineConfig, device_type: str, is_one_group: bool) -> list[str]:
    """Return a note for each option of `config` that has no effect on this job's ranks.

    `device_type` is "cpu" or "cuda", and `is_one_group` says whether all ranks together hold one copy of the model.
    """
    notes = []
    if config.cpu_offload and device_type == "cpu":
        notes.append("engine.cpu_offload saves no memory on CPU ranks; its code path runs all the same")
    if config.offload_activations and device_type == "cpu":
        notes.append("engine.offload_activations saves no memory on CPU ranks; its code path runs all the same")
    if config.sharding == "hybrid" and is_one_group:
        notes.append("engine.sharding=hybrid has no effect with one group of ranks; set engine.shard_size")
    return notes


def flattens(config: EngineConfig) -> bool:
    """Return whether `config` asks for flat parameters. The default is true, except for FSDP1 with `compile`."""
    if config.flatten_parameters is None:
        return not (config.name == "fsdp1" and config.compile)
    return config.flatten_parameters


def shard_group_size(config: EngineConfig, world_size: int, local_size: int) -> int:
    """Return the number of ranks that together hold one copy of the model.

    Args:
        config: The `engine` section of the config.
        world_size: The number of ranks in the job.
        local_size: The number of ranks on each machine, which is the default group size for hybrid sharding.

    Raises:
        Refusal: If a group for hybrid sharding would have one rank, or its size would not divide `world_size`; or if
            a size of tensor, context or expert parallelism does not divide the ranks.
    """
    size = 1 if config.name == "ddp" else world_size
    if config.sharding == "hybrid" and world_size > 1:
        size = config.shard_size or local_size
        if size < 2 or world_size % size:
            raise Refusal(
                f"engine.sharding=hybrid needs groups of 2 or more ranks that divide all {world_size}, but a group "
                f"would have {size}.",
                "Set engine.shard_size, or use engine.sharding=full.",
            )
    in_group = f"the job's {size} rank(s)" if size == world_size else f"the {size} ranks of a hybrid group"
    per_tp_rank = f"the job's {world_size} rank(s)" + (f" / tp_size={config.tp_size}" if config.tp_size > 1 else "")
    for name, value, ranks, where in (
        ("tp_size", config.tp_size, size, in_group),
        ("cp_size", config.cp_size, world_size // config.tp_size, per_tp_rank),
        ("ep_size", config.ep_size, size, in_group),
    ):
        if ranks % value:
            sizes = listing([other for other in range(1, ranks + 1) if ranks % other == 0], 12)
            raise Refusal(f"engine.{name}={value} does not divide {where}.", f"These sizes would: {sizes}.")
    return size


def describe(config: EngineConfig) -> str:
    """Return the engine's name and the options of `config`, which the job prints when it starts."""
    engine = ENGINES[config.name]
    options = [config.name, f"sharding={config.sharding}" if engine.footprint.gathers else "not sharded"]
    if engine.flattens:
        options.append(f"flatten_parameters={str(flattens(config)).lower()}")
    options += [f"{name}={vars(config)[name]}" for name in ("tp_size", "cp_size", "ep_size") if vars(config)[name] > 1]
    flags = "cpu_offload", "offload_activations", "activation_checkpointing", "compile"
    options += [name for name in flags if vars(config)[name]]
    if config.activation_checkpointing and config.recompute_every > 1:
        options.append(f"recompute_every={config.recompute_every}")
    if config.activation_checkpointing and config.keep_matmuls:
        options.append("keep_matmuls")
    return ", ".join(options)
