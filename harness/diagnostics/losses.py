"""Checks that a loss gives the whole batch's result, however ranks and micro-batches divide the batch.

The harness weighs the loss of each part of a batch by the part's *count*, which is the denominator of its mean loss. So
`count * loss` must add up over the parts, and each sample's gradient must not depend on the other samples. The
gradients are taken at the output of the *head*, the last layer with weights. Gradients show a wrong weighting even in a
new model, on which every sample has about the same loss.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.torch_names import NormBase
from harness.data.loading.order import split_evenly
from harness.diagnostics import additivity
from harness.diagnostics.additivity import Values
from harness.diagnostics.probes import ClassWeightWatch, ConstantNoise
from harness.diagnostics.trial import Inconclusive, Samples, Trial
from harness.distributed import sync_batchnorm
from harness.distributed.global_batch import MicroBatchContext
from harness.errors import Refusal
from harness.tasks.task import TaskAdapter, zero_if_empty

IF_MEANT = "If it is meant to depend on the split, give the task `depends_on_split = True`."
# The checks multiply the head's output by this. Large logits make a softmax confident, and rounding errors then cause
# large relative differences in the loss and its gradients.
_HEAD_SCALE = 0.01
_SMALL_LOSS = 0.05  # if the mean loss is below this value, differences are measured relative to this value instead
_LATE_STEP = 10**6  # a trial pretends to be at this step, to switch on the terms that a schedule adds later


class LossCheck:
    """The checks of one task's loss. Each public method raises Inconclusive if the loss cannot run on the samples.

    Args:
        trial: Runs the task's code.
        task: The task whose loss is checked.
        samples: The samples to try it on.
    """

    def __init__(self, trial: Trial, task: TaskAdapter, samples: Samples) -> None:
        self._trial, self._task = trial, task
        self._sets, self._collate = samples
        self._head: nn.Module | None = None  # if None, no output is shrunk and no gradients are compared
        self._has_class_weights = False
        self._has_micro_batches = False  # if true, each part sees the state that the part before it has left

    def require_whole_batch_result(self, has_micro_batches: bool) -> None:
        """Collective. Refuse a loss that depends on how a batch is divided among the ranks.

        If `has_micro_batches` is true, the loss must not depend on the division into micro-batches either.
        """
        trial = self._trial
        self._has_micro_batches = has_micro_batches
        with self._without_noise():
            if trial.context.user_collective_at and not has_micro_batches:
                raise Inconclusive(
                    f"the collective call at {trial.context.user_collective_at} cannot run in one process"
                )
            if trial.context.gathered_at:
                self._head = None
                differences, _ = additivity.not_adding_up(trial, self._measure_across_ranks, self._even_sets())
            else:
                differences = self._differences()
        if differences:
            how = f"for count * loss, {differences['loss']}" if "loss" in differences else differences.popitem()[1]
            raise Refusal(
                f"the loss depends on how the batch is split into ranks and micro-batches: {how}.",
                "Return a mean, not a sum. If it is a mean over tokens, class weights or unmasked targets, give the "
                "task a `count(batch)` that returns their total. If the loss compares samples with each other, gather "
                f"them with harness.all_gather. If it follows a schedule, read harness.current_step(). {IF_MEANT}",
            )

    def require_same_on_all_ranks(self) -> None:
        """Collective. Refuse a loss that differs between ranks for the same samples and random numbers."""
        trial, samples = self._trial, self._sets[0]
        with self._without_noise():
            if trial.context.user_collective_at or trial.context.gathered_at:
                return
            with trial.sandbox(self._task):
                first, *others = self._run(samples)
            ranks = [rank for rank, values in enumerate(others, start=1) if additivity.differ(trial, first, values)]
            if ranks and additivity.is_deterministic(trial, self._measure, samples, 0):
                raise Refusal(
                    f"the same samples have another loss on rank {ranks[0]} than on rank 0.",
                    f"Look for code that depends on the rank, or on state that each rank keeps. {IF_MEANT}",
                )

    def is_repeatable(self) -> bool:
        """Collective. Return whether the loss, in training mode, is the same in every run from the same seeds."""
        runs = (self._measure(self._sets[:1], 0)[0] for _ in range(1 + additivity.REPEATS))
        first = next(runs)
        return all(torch.allclose(first[name], run[name], rtol=1e-5, equal_nan=True) for run in runs for name in first)

    def _differences(self) -> dict[str, str]:
        """Compare batches with their parts in several ways, and return the first differences that any way shows."""
        trial, sets = self._trial, self._sets
        is_random, reads_step = trial.drew_random_numbers, trial.context.reads_step
        measure = partial(self._measure, constant_noise=is_random)
        differences, zeros = additivity.not_adding_up(trial, measure, sets)
        if is_random and "loss" in zeros:  # the constant noise may have masked every sample
            differences, _ = additivity.not_adding_up(trial, self._measure, sets)
        if not differences and self._has_class_weights and not hasattr(self._task.inner, "count"):
            differences = {"weights": "torch's cross-entropy divides by the sum of the batch's class weights"}
        if not differences and (trial.is_exact or reads_step):
            # A term of the loss may apply only in later steps, or only to confident predictions. No prediction is
            # confident while the head's output is scaled by `_HEAD_SCALE`. So try again at a late step and, in fp32,
            # without that scaling.
            if trial.is_exact:
                self._head = None
            with suppress(Inconclusive):  # the loss may look up the step in a table that is only as long as the run
                late_measure = partial(measure, step=_LATE_STEP)
                differences, _ = additivity.not_adding_up(trial, late_measure, sets[:2], _SMALL_LOSS * len(sets[0]))
        return differences

    @contextmanager
    def _without_noise(self) -> Iterator[None]:
        """Switch off dropout and BatchNorm's batch statistics, which always depend on the split, and call `_probe`.

        At first only the innermost modules go into eval mode, since a model may compute its loss only in training
        mode. If the loss still draws random numbers, all modules go into eval mode. If the loss cannot run like that,
        the first arrangement is used after all.
        """
        modes = {module: module.training for module in self._trial.engine.tree.modules()}

        def probe(all_in_eval: bool) -> None:
            for module, training in modes.items():
                is_innermost = isinstance(module, NormBase) or not list(module.children())
                goes_to_eval = all_in_eval or (is_innermost and module is not self._task.inner)
                module.training = training and not goes_to_eval
            self._probe()

        try:
            probe(all_in_eval=False)
            if self._trial.drew_random_numbers:
                try:
                    probe(all_in_eval=True)
                except Inconclusive:
                    probe(all_in_eval=False)
            yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _probe(self) -> None:
        """Run the loss once, to find its head and class weights. The trial notes random draws and collective calls."""
        trial, samples = self._trial, self._sets[0]
        self._head = None
        leaves = [module for module in trial.engine.model.modules() if not list(module.children())]
        layers = [leaf for leaf in leaves if list(leaf.parameters()) and not isinstance(leaf, torch.jit.ScriptModule)]
        called: list[int] = []  # indices into `layers`, so that all ranks can take rank 0's answer

        def note_call(index: int, _layer: nn.Module, _inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.requires_grad:
                called.append(index)

        def compute(model: nn.Module, batch: Any, count: float) -> tuple[int | None, bool]:
            with ExitStack() as hooks, ClassWeightWatch() as watch:
                for index, layer in enumerate(layers):
                    hooks.enter_context(layer.register_forward_hook(partial(note_call, index)))
                self._compute(model, batch, count, len(samples))
            return called[-1] if called else None, watch.has_seen

        with trial.sandbox(self._task):
            head_index, self._has_class_weights = trial.call(compute, samples, self._collate)[0]
        self._head = None if head_index is None else layers[head_index]

    def _measure(
        self, batches: list[list[Any]], seed: int, constant_noise: bool = False, step: int = 0
    ) -> list[Values]:
        """Return the result of `_compute` for each of the `batches`.

        A *sandbox* is a context of the trial that undoes, at its end, every effect of the code inside it. If the job
        has micro-batches, all `batches` run in one sandbox, so each sees the state that the one before has left.
        Otherwise the batches stand for different ranks, and each gets a fresh sandbox.
        """
        results = []
        groups = [batches] if self._has_micro_batches else [[samples] for samples in batches]
        for group in groups:
            with self._trial.sandbox(self._task, seed, step_override=step):
                results += [self._run(samples, constant_noise)[0] for samples in group]
        return results

    def _even_sets(self) -> list[list[Any]]:
        """Return sets of samples that divide evenly among the ranks, with at least two samples for each rank.

        A contrastive loss may offset its labels by the rank times the local batch size, which assumes equal shares.
        """
        ranks = self._trial.world.data_size
        pool = [sample for samples in self._sets for sample in samples]
        size = ranks * max(2, len(self._sets[0]) // ranks)
        if size > len(pool):
            raise Inconclusive(f"it calls harness.all_gather, and a batch for {ranks} ranks would not fit on one rank")
        return [pool[start : start + size] for start in range(0, len(pool) - size + 1, size)]

    def _measure_across_ranks(self, batches: list[list[Any]], seed: int) -> list[Values]:
        """Do what `_measure` does, for a loss that calls `harness.all_gather`.

        If `batches` has one batch, rank 0 runs all of it while the other ranks run padding. If it has several, they are
        the parts of one batch, whose samples are then divided evenly among the ranks.
        """
        world = self._trial.world
        samples = [sample for part in batches for sample in part]
        ranks = world.data_size
        by_rank = split_evenly(samples, ranks) if len(batches) > 1 else [samples] + [[]] * (ranks - 1)
        local = by_rank[world.data_rank]
        with self._trial.sandbox(self._task, seed):
            results = self._run(local or samples[:2], context=MicroBatchContext(is_padding=not local))
        return [values for values, part in zip(results[:: world.peers], by_rank, strict=True) if part]

    def _run(self, samples: Any, constant_noise: bool = False, context: MicroBatchContext | None = None) -> list[Any]:
        """Return each rank's values for one batch of samples. Call this inside a sandbox."""
        compute = partial(self._compute, size=len(samples), constant_noise=constant_noise)
        return self._trial.call(compute, samples, self._collate, context)

    def _compute(self, model: nn.Module, batch: Any, count: float, size: int, constant_noise: bool = False) -> Values:
        """Return `count * loss` for a batch of `size` samples, and if possible each sample's gradient norm."""
        outputs: list[Tensor] = []  # empty, or the head's last output

        def shrink(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            outputs[:] = [output * _HEAD_SCALE]
            return outputs[0]

        with (
            torch.set_grad_enabled(self._trial.engine.allows_gradients_in_run),
            sync_batchnorm.without_batch_statistics(),
            ConstantNoise() if constant_noise else nullcontext(),
            nullcontext() if self._head is None else self._head.register_forward_hook(shrink),
        ):
            total = zero_if_empty(self._task.loss(model, batch), count) * count
            values = {"loss": total.detach().double().cpu()}
            if outputs and outputs[0].requires_grad and total.requires_grad and outputs[0].shape[:1] == (size,):
                (gradient,) = torch.autograd.grad(total, outputs, materialize_grads=True)
                norms = torch.linalg.vector_norm(gradient.reshape(size, -1), dim=1, dtype=torch.float32)
                values["each/gradient"] = norms.double().cpu()
        return values
