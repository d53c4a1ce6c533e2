"""The harness for people who keep their own loop. docs/api.md describes it."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness import pulse
from harness.checkpoint import folder as checkpoints
from harness.checkpoint import shared
from harness.compat.torch_names import tree_leaves
from harness.config.parse import parse
from harness.config.schema import Config, LaunchConfig
from harness.data.loading import splits
from harness.data.loading.batches import Batch, Collate, MicroBatch
from harness.distributed.launch import cluster, devices
from harness.distributed.launch import run as ranks
from harness.distributed.world import current_world
from harness.engines import support
from harness.errors import Refusal, Stopped, suggest
from harness.optim import schedules
from harness.optim.sharded import OptimizerFactory
from harness.reporting.console import Console
from harness.tasks.causal_lm import CausalLM
from harness.tasks.classification import Classification
from harness.tasks.task import Task
from harness.training import job
from harness.training.learner import Learner
from harness.training.stats import StepStats

_TASKS = {"classification": Classification, "causal_lm": CausalLM}


def launch(function: Callable[..., Any], *args: Any, logs: str | Path | None = None, **options: Any) -> list[Any]:
    """Call `function(*args)` on every rank, and return the results of the ranks that this process started.

    `options` are the config's `launch` keys. With `logs`, each rank's output goes to a file in that folder.
    Raises HarnessError if a rank fails, hangs or dies.
    """
    return launch_ranks(partial(function, *args), parse(LaunchConfig, options, "launch."), logs)


def launch_ranks(
    function: Callable[[], Any], config: LaunchConfig, logs: str | Path | None, may_fork: bool = False
) -> list[Any]:
    """`launch` with typed settings. See `distributed.launch.run` for what `may_fork` promises."""
    with cluster.connect(devices.place(config).nproc, config.timeout_s) as group, contextlib.ExitStack() as stack:
        folder = Path(logs or stack.enter_context(tempfile.TemporaryDirectory()))
        # Whether the function offloads is not known yet, and its own code may well reduce CPU tensors.
        return ranks.run(function, group, config, folder, offloads=True, captures_output=bool(logs), may_fork=may_fork)


class Trainer:
    """A model on an engine. Making one, and all its methods, are collective."""

    def __init__(
        self,
        model: Callable[[], nn.Module],
        task: Any = "classification",
        optimizer: OptimizerFactory = torch.optim.AdamW,
        *,
        save_on_stop: str | Path | None = None,
        **settings: Any,
    ) -> None:
        """`model` builds the model; `optimizer` takes parameter groups. `settings` are sections of the config."""
        _world = current_world()
        if isinstance(model, nn.Module) or isinstance(optimizer, torch.optim.Optimizer):
            raise Refusal(
                "pass functions that build the model and the optimizer, such as lambda: Net(), not the objects."
            )
        if isinstance(task, str) and task not in _TASKS:
            raise Refusal(f"there is no task called {task}.", suggest(task, _TASKS))
        named = ("engine", "precision", "scheduler")
        sections = {key: {"name": it} if key in named and isinstance(it, str) else it for key, it in settings.items()}
        self._config, self._world = parse(Config, sections), _world
        self.rank, self.world_size, self.device = _world.rank, _world.size, _world.device
        self._console, total = Console(_world.is_main, quiet=False), self._config.trainer.max_steps
        if total is None and schedules.needs_length(self._config.scheduler):
            raise Refusal("this scheduler needs the run's length.", "Pass trainer={'max_steps': N}.")
        support.check(self._config.engine)
        job.prepare(self._config, _world)
        self._learner = Learner(model, Task(_TASKS[task]() if isinstance(task, str) else task), self._config, _world)
        self._learner.start_training(optimizer)
        self._learner.updater.schedule = partial(schedules.factor, self._config.scheduler, total=total)
        self._console.notes(self._learner.engine.notes)
        self._own_folders: set[Path] = set()
        self._save_on_stop = save_on_stop
        pulse.set_phase("your loop")
        _world.stop_points.enable(save_on_stop is not None)

    @property
    def steps(self) -> int:
        """How many steps have been made, counting those before a `load`."""
        return self._learner.progress.step

    def batches(self, dataset: Any, collate: Collate | None = None) -> Iterator[Batch]:
        """This rank's share of each global batch, from the present position and without end."""
        split = splits.describe("train", dataset, collate)
        batches = job.training_batches(
            split, job.open_stream(split, self._config, self._world), self._config, self._world
        )
        return batches.starting_at(self._learner.progress.position)

    def step(self, batch: Any, samples: int | None = None) -> StepStats:
        """One update, from one of `batches`, or from this rank's own batch of `samples` samples."""
        progress, updater = self._learner.progress, self._learner.updater
        if isinstance(batch, Batch):
            stats = updater.step(batch.parts)
            progress.epoch, progress.offset = batch.after
        else:
            first = next(it for it in tree_leaves(batch) if isinstance(it, Tensor))
            stats = updater.step([MicroBatch(batch, range(len(first) if samples is None else samples))])
        if updater.stop_signal and self._save_on_stop is not None:
            self.save(self._save_on_stop)
            raise Stopped(updater.stop_signal)
        return stats

    def validate(self, dataset: Any, collate: Collate | None = None) -> dict[str, float]:
        self._world.checked_barrier("validate")
        split = splits.describe("val", dataset, collate)
        batches = job.validation_batches(
            split, job.open_stream(split, self._config, self._world), self._config, self._world
        )
        try:
            return self._learner.validate(batches).metrics
        except Stopped:
            if self._save_on_stop is not None:
                self.save(self._save_on_stop)
            raise

    def save(self, folder: str | Path) -> Path:
        """Write `folder`/step-N, and keep the latest `checkpoint.keep` there."""
        self._world.checked_barrier("save")
        folder = Path(folder).resolve()
        if folder not in self._own_folders:
            if self._world.broadcast_from_main(lambda: bool(checkpoints.by_step(folder))):
                raise Refusal(
                    f"{folder} holds another run's checkpoints.", "Load from it first, or use another folder."
                )
            shared.require_shared(folder, self._world)
            self._world.broadcast_from_main(lambda: checkpoints.tidy(folder))
            self._own_folders.add(folder)
        return self._learner.save(folder, {}, wait=True)

    def load(self, path: str | Path, missing_ok: bool = False) -> bool:
        """Go on from a checkpoint, or from a folder's newest sound one. Returns whether there was one."""
        self._world.checked_barrier("load")
        path = Path(path)
        if missing_ok and not self._world.broadcast_from_main(lambda: checkpoints.holds_any(path)):
            return False
        check = partial(shared.verify, world=self._world)
        found, manifest = checkpoints.choose(path, "latest", check, self._console.warn)
        self._learner.restore(found, manifest)
        if found != path:  # a folder that this run now continues
            self._world.broadcast_from_main(lambda: checkpoints.set_aside_after(found.parent, self.steps))
            self._own_folders.add(found.parent.resolve())
        return True

    def state_dict(self) -> dict[str, Tensor]:
        """The whole model, on the CPU of every rank, under its own names."""
        return self._learner.state_dict()
