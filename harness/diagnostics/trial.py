"""Trial runs: calling the user's code on the sharded model, on a few samples, without any lasting effect.

A trial needs no copy of the model, and so works at any size. Every rank runs the same samples and gets all ranks'
results. The checks use rank 0's result, so that all ranks reach the same verdict and keep making the same calls.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from harness import liveness, seeding
from harness.compat.deep_copies import deep_copy
from harness.data.loading.batches import Collate, to_device
from harness.distributed.global_batch import MicroBatchContext
from harness.engines import python_state
from harness.engines.base import Engine
from harness.errors import first_line
from harness.tasks import metric_objects
from harness.tasks.passes import PassRunner
from harness.tasks.task import TaskAdapter

Compute = Callable[[nn.Module, Any, float], Any]  # takes the model, a batch on the device, and the batch's count


class Inconclusive(Exception):
    """A check could not be made. The text gives the reason, and all ranks raise the error together."""


class Samples(NamedTuple):
    """The samples that a check runs on.

    Attributes:
        sets: A few lists of samples, each about as large as a batch, and the same on every rank.
        collate: Makes a batch of some samples.
    """

    sets: list[list[Any]]
    collate: Collate


class Trial:
    """Runs a task's code through `call`, inside a `sandbox` that undoes its effects.

    Args:
        engine: The engine that holds the model.
        channels_last: Whether to put image batches into that memory format.

    Attributes:
        is_exact: Whether the arithmetic is fp32 throughout. The checks can then use tight tolerances.
        context: What the code did on rank 0 in the last call, such as calling `harness.all_gather`.
        drew_random_numbers: Whether the last call used a global random generator on any rank.
    """

    def __init__(self, engine: Engine, channels_last: bool) -> None:
        self.engine, self.world, self._channels_last = engine, engine.world, channels_last
        self.is_exact = not (engine.precision.is_mixed or engine.precision.uses_tf32)
        self.context = MicroBatchContext()
        self.drew_random_numbers = False
        self._passes = PassRunner(engine.tree, engine.world, syncs_batchnorm=False)

    @contextmanager
    def sandbox(self, task: TaskAdapter, seed: int = 0, step_override: int = 0) -> Iterator[None]:
        """Collective. Seed all generators, and afterwards undo whatever the block has changed in the task and model.

        Args:
            task: The task whose code the block runs.
            seed: Seeds the global generators, and those that the task and the modules hold.
            step_override: If not 0, what `harness.current_step` returns to the code that `call` runs.
        """
        self._task, self._step_override = task, step_override  # for `call`
        tree, device = self.engine.tree, self.world.device
        with liveness.phase("check"), seeding.preserved(device), ExitStack() as stack:
            stack.enter_context(metric_objects.discarding_updates(task.metrics))
            stack.callback(self.engine.release)
            stack.enter_context(python_state.remember(task.inner, tree, with_modules=True))
            stack.enter_context(mock.patch.dict(getattr(task.inner, "__dict__", {}), self._copied_attributes(task)))
            generators = python_state.generators_of([task.inner, *tree.modules()])
            stack.enter_context(python_state.preserve_generators(generators))
            seeding.seed_all(seed, device, generators)
            yield

    def call(
        self, compute: Compute, samples: Sequence[Any], collate: Collate, context: MicroBatchContext | None = None
    ) -> list[Any]:
        """Collective. Inside a sandbox, run some of the task's code on one batch, and return each rank's result.

        Args:
            compute: The code to run. It is never compiled.
            samples: The batch's samples.
            collate: Makes the batch.
            context: Decides what `harness.all_gather` returns to the code. By default `harness.all_gather` sends
                nothing, and repeats this rank's tensor once for each data-parallel rank.

        Raises:
            Inconclusive: The user's code has raised an error on some rank. The real run will report that error.
        """
        task, device = self._task, self.world.device
        local_context = context or MicroBatchContext(
            simulated_ranks=self.world.data_size, step_override=self._step_override
        )

        def in_pass(model: nn.Module) -> tuple[Any, str | None]:
            try:
                with self._passes.running(local_context, task, watches=not self.engine.watches_collectives):
                    batch = collate(deep_copy(list(samples), {}))  # the code may change its input in place
                    count = task.count(batch, len(samples))
                    return compute(model, to_device(batch, device, self._channels_last), count), None
            except Exception as error:
                return None, f"it fails on {len(samples)} sample(s): {first_line(error)}"

        uncompiled = torch.compiler.set_stance("force_eager") if self.engine.compiler else nullcontext()
        with uncompiled, seeding.tracking_use(device) as has_drawn:
            result, error = self.engine.run(in_pass, "check")
            outcome = result, error, has_drawn(), local_context
        results, errors, draws, contexts = zip(*self.world.gather(outcome), strict=True)
        self.context = contexts[0]
        self.drew_random_numbers = any(draws)
        if any(errors):
            raise Inconclusive(next(filter(None, errors)))
        return list(results)

    def _copied_attributes(self, task: TaskAdapter) -> dict[str, Any]:
        """Return deep copies of the task's attributes that can be copied. The sharded modules are not copied."""
        attributes, tree = getattr(task.inner, "__dict__", {}), self.engine.tree
        shared = (task.inner, *tree.modules(), *tree.parameters())
        memo = task.frozen_params_memo() | {id(part): part for part in shared}
        torch_attributes = vars(nn.Module()) if isinstance(task.inner, nn.Module) else {}
        copies = {}
        for name in attributes.keys() - torch_attributes.keys():
            with suppress(Exception):  # a lock or an open file, say
                attempt = dict(memo)  # a failed copy must not leave half-built objects in the memo
                copies[name] = deep_copy(attributes[name], attempt)
                memo = attempt
        return copies
