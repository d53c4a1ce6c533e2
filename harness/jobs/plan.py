"""`harness plan`: estimates a job's memory and traffic in one process, without launching any rank."""

from functools import partial

from harness.config import targets
from harness.config.param_groups import read_rules
from harness.config.schema import Config
from harness.data.loading import sizes, splits
from harness.planning import auto, memory_estimate, meshes
from harness.planning.memory_estimate import MemoryEstimate, Workload
from harness.pretrained import conventions
from harness.training import setup


def estimate(config: Config) -> MemoryEstimate:
    """Return how much memory one rank of the job in `config` would hold, and how much it would send in a step.

    The job has the ranks and the GPU memory that `config.plan` gives. Each `auto` setting is resolved for them.
    """
    return memory_estimate.estimate(*_resolved(config))


def fitting_mesh(config: Config, micro_batch: int) -> MemoryEstimate | None:
    """Return the estimate for the device mesh on which the job in `config` fits in memory with the least traffic.

    If no mesh fits with `micro_batch` samples in a micro-batch, the meshes are tried again with one sample. If still no
    mesh fits, return None.
    """
    return meshes.cheapest_fitting(*_resolved(config), usable_bytes(config), micro_batch)


def usable_bytes(config: Config) -> float:
    """Return how many bytes tensors may take on a GPU with the memory that `config.plan` gives."""
    return memory_estimate.usable_memory(config.plan.memory_gib * 2**30, on_gpu=True)


def _resolved(config: Config) -> tuple[Config, Workload]:
    """Return the config with each `auto` resolved, and the `Workload` that describes its model, task and data."""
    config = conventions.with_model_defaults(config, None)
    split = splits.build(config.data, "train", config.seed, None, None)
    example = next(iter(split.dataset)) if split.length is None else split.dataset[0]
    config = setup.with_sizes_from_data(config, split.dataset, example)
    precision: str = config.precision.name
    if precision == "auto":
        precision = "fp32" if config.launch.device == "cpu" else "bf16"
    work = Workload(
        partial(targets.build_model, config.model),
        partial(setup.make_task, config.task),
        config.optimizer,
        read_rules(config.param_groups),
        split,
        sizes.by_size(split)[-1],  # the largest sample
        precision,
        config.plan.world_size,
    )
    if auto.is_requested(config):
        config = auto.choose(config, work, usable_bytes(config), None)[0]
    return config, work
