"""`harness plan`."""

from dataclasses import replace
from functools import partial

from harness.config import targets
from harness.config.param_groups import read_rules
from harness.config.schema import Config
from harness.data.loading import splits
from harness.training import auto, conventions, footprint, setup
from harness.training.footprint import Estimate, Workload


def estimate(config: Config) -> Estimate:
    """What one rank of the planned job holds and sends. Settings that are `auto` are chosen for that job."""
    config = conventions.settled(config, None)
    split = splits.build(config.data, "train", config.seed, None, None)
    example = next(iter(split.dataset)) if split.length is None else split.dataset[0]
    config = replace(config, model=splits.fill_model_arguments(config.model, split.dataset, example))
    config = replace(config, task=splits.fill_task_arguments(config.task, split.dataset, example))
    precision: str = config.precision.name
    if precision == "auto":
        precision = "fp32" if config.launch.device == "cpu" else "bf16"
    work = Workload(
        partial(targets.build_model, config.model),
        partial(setup.make_task, config.task),
        config.optimizer,
        read_rules(config.param_groups),
        split,
        example,
        precision,
        config.plan.world_size,
    )
    if auto.is_wanted(config):
        config = auto.choose(config, work, footprint.room_in(config.plan.memory_gib * 2**30, on_gpu=True), None)[0]
    return footprint.estimate(config, work)
