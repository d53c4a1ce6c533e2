"""The stages of set-up that training shares with `harness eval`, `predict` and `plan`.

A *spec* is a dict with a `_target_`, which names the class or function that builds an object.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from harness.checkpoint import trust
from harness.checkpoint.format.manifest import Manifest
from harness.compat import deterministic_kernels, log_filters
from harness.config import targets
from harness.config.parse import differences
from harness.config.schema import Config
from harness.config.sections import ModelSettings
from harness.data.loading import splits
from harness.distributed.world import World
from harness.engines import support
from harness.engines.base import Engine
from harness.errors import Refusal, listing
from harness.init.sharding import ShardedModel, shard_model
from harness.pretrained.description import learned_positions
from harness.tasks.task import TaskAdapter


def prepare_rank(config: Config, world: World) -> None:
    """Collective. Apply the process-wide settings of `config`, such as deterministic kernels.

    Raises:
        Refusal: The ranks of the `world` were started with different configs.
    """
    own = dataclasses.asdict(config)
    # The ranks compare their configs, except for sections that may rightly differ by rank. Those include every section
    # that holds an object which the user's script has built, such as a stream. `_object_` marks such an object.
    own = {
        key: section
        for key, section in own.items()
        if key not in ("launch", "loggers", "extra") and "'_object_'" not in repr(section)
    }
    own["callbacks"] = {"names": list(config.callbacks)} | own.get("callbacks", {})
    if changed := differences(world.broadcast_from_main(lambda: own), own):
        listed = listing(f"{key} ({first!r} against {second!r})" for key, (first, second) in changed.items())
        raise Refusal(f"rank 0 and rank {world.rank} have different configs: {listed}.", "Start all with one command.")
    support.shard_group_size(config.engine, world.size, world.local_size)  # Refuses sizes that do not divide.
    trust.trust_all(config.trust)
    log_filters.install()
    if config.trainer.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    deterministic_kernels.switch(config.trainer.deterministic and world.device.type == "cuda")
    torch.backends.cudnn.benchmark = not config.trainer.deterministic


def make_task(task: Any) -> TaskAdapter:
    """Return the `task` wrapped in a TaskAdapter. If the task is a spec, it is built first."""
    return TaskAdapter(targets.factory(task)() if targets.is_spec(task) else task)


def is_built_in(model: Any) -> bool:
    """Return whether `model`, which is a spec or a function, builds one of the harness's own models."""
    function = getattr(model, "func", model)  # A partial is judged by the function that it wraps.
    name = model["_target_"] if targets.is_spec(model) else getattr(function, "__module__", "")
    return str(name).startswith("harness.models.")


def require_fit(dataset: Any, engine: Engine, task: TaskAdapter) -> None:
    """Refuse a `dataset` with more token ids or positions than the `engine`'s model has, or with other image sizes.

    The `task` is also told the range of the dataset's labels, and refuses a model whose head is too small for them.
    """
    task.expect_labels(splits.label_range(dataset))
    known = getattr(getattr(engine.model, "config", engine.model), "vocab_size", None)
    if isinstance(known, int) and (needed := getattr(dataset, "vocab_size", 0)) > known:
        raise Refusal(
            f"the data has {needed} token ids, but the model only {known}.",
            "Use the model's own tokenizer; or enlarge the model's vocab_size, which keeps the rows that it has.",
        )
    limit = learned_positions(engine.model)
    if limit and (longest := getattr(dataset, "most_positions", 0)) > limit:
        raise Refusal(
            f"a conversation has {longest + 1} tokens, but the model has {limit} positions.",
            f"Set data.seq_len={limit}.",
        )
    image_sizes: set[int] = getattr(dataset, "image_sizes", set())
    for module in engine.model.modules():
        # timm's PatchEmbed, and torchvision's VisionTransformer, take images of one size only.
        only_size = getattr(module, "img_size", None) if getattr(module, "strict_img_size", False) else None
        if type(module).__module__ == "torchvision.models.vision_transformer" and hasattr(module, "image_size"):
            only_size = (module.image_size,)
        if only_size and (others := image_sizes - set(only_size)):
            raise Refusal(
                f"data.augment.sizes has images of {min(others)} pixels, but the model takes only {only_size[0]}.",
                "For one of timm's vision transformers, add +model.dynamic_img_size=true. Or leave out the sizes.",
            )


def shard_with_task(
    build_model: Callable[[], nn.Module],
    task: TaskAdapter,
    settings: ModelSettings,
    world: World,
    stored: Manifest | None,
    users_code: str | None,
    classes: list[str] | None = None,
) -> ShardedModel:
    """Collective. Put the model and the task's modules on the engine, and the task's metric objects on the device.

    Args:
        build_model: Builds the unsharded model.
        task: The task.
        settings: The settings of the model and the engine.
        world: The job's ranks.
        stored: The manifest of the checkpoint that will be loaded. If it is given, the weights are not initialised.
        users_code: A phrase that names the user's code that may touch the model between steps, or None if no code may.
        classes: The training data's class names.
    """
    task.move_metrics(world.device)
    model = shard_model(build_model, task.inner, settings, world, stored, users_code, classes)
    task.add_external_metrics(model.engine.model, world.device)
    if task.generation:
        task.generation.check(model.engine.model)
    return model


def with_sizes_from_data(config: Config, dataset: Any, example: Any) -> Config:
    """Return the config with each `auto` argument of the model, and of the task's models, taken from the data.

    Args:
        config: The config. A model or a task that was given as an object stays as it is.
        dataset: The training dataset, or None.
        example: One of the dataset's samples.
    """
    if targets.is_spec(config.model):
        config = dataclasses.replace(config, model=splits.fill_model_arguments(config.model, dataset, example))
    if targets.is_spec(config.task):
        config = dataclasses.replace(config, task=splits.fill_task_arguments(config.task, dataset, example))
    return config
