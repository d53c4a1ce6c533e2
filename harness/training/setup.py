"""The first things that every job does on its ranks, whether it trains or not."""

import dataclasses
import os
import re
from typing import Any

import torch

from harness.checkpoint import trust
from harness.compat import deterministic_kernels
from harness.config import targets
from harness.config.parse import differences
from harness.config.schema import Config
from harness.data.loading import splits
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.errors import Refusal, listing
from harness.tasks.task import TaskAdapter


def prepare_rank(config: Config, world: World) -> None:
    """Collective. Refuse ranks that were started with different configs, and choose this process's kernels."""
    own = dataclasses.asdict(config)
    # An object that the user built may rightly differ by rank, as a stream or a logger does.
    own = {
        key: it for key, it in own.items() if key not in ("launch", "loggers", "extra") and "'_object_'" not in repr(it)
    }
    own["callbacks"] = {"names": list(config.callbacks)} | own.get("callbacks", {})
    if changed := differences(world.broadcast_from_main(lambda: own), own):
        listed = listing(f"{key} ({first!r} against {second!r})" for key, (first, second) in changed.items())
        raise Refusal(f"rank 0 and rank {world.rank} have different configs: {listed}.", "Start all with one command.")
    trust.trust_all(config.trust)
    if config.trainer.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    deterministic_kernels.switch(config.trainer.deterministic and world.device.type == "cuda")
    torch.backends.cudnn.benchmark = not config.trainer.deterministic


def make_task(task: Any) -> TaskAdapter:
    """From the task itself, or from its spec."""
    return TaskAdapter(targets.factory(task)() if targets.is_spec(task) else task)


def is_built_in(model: Any) -> bool:
    """Whether a spec or a function builds one of the harness's own models."""
    function = getattr(model, "func", model)  # of a partial
    name = model["_target_"] if targets.is_spec(model) else getattr(function, "__module__", "")
    return str(name).startswith("harness.models.")


def require_fit(dataset: Any, engine: Engine, task: TaskAdapter) -> None:
    """Refuse data with tokens or positions that the model lacks, and have the task watch for such labels."""
    task.expect_labels(splits.label_range(dataset))
    known = getattr(getattr(engine.model, "config", engine.model), "vocab_size", None)
    if isinstance(known, int) and (needed := getattr(dataset, "vocab_size", 0)) > known:
        raise Refusal(f"the data has {needed} token ids, but the model only {known}.", "Use the model's own tokenizer.")
    tables = [
        it for name, it in engine.model.named_modules() if re.search(r"(wpe|_positions|position_embeddings)$", name)
    ]
    limit = getattr(getattr(engine.model, "config", None), "max_position_embeddings", None)
    if tables and isinstance(limit, int) and (longest := getattr(dataset, "most_positions", 0)) > limit:
        raise Refusal(
            f"a conversation has {longest + 1} tokens, but the model has {limit} positions.",
            f"Set data.seq_len={limit}.",
        )
