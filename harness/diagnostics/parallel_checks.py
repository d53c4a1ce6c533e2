"""Checks that tensor and context parallelism compute what the whole model would.

These checks need no copy of the model, and so work at any size. The sharded model runs a batch twice, without gradients
or dropout. In the first run nothing is divided: every split layer takes and returns whole tensors, and every rank has
all tokens. The second run follows the *plan*, which says how each layer is split. A wrong plan cannot affect the first
run, so the plan is right if both runs give the same values.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from harness.compat.torch_names import tree_leaves
from harness.data.loading.streams import digest_of
from harness.diagnostics.trial import Inconclusive, Trial
from harness.distributed.world import World
from harness.errors import Refusal
from harness.parallel.model import ParallelModel
from harness.tasks.task import TaskAdapter

_TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 1e-1, "float8": 3e-1}  # relative; a wrong plan is off by about 1
_FEATURES = 64  # Only so many features of each token are kept for the comparison.
# Maps a place in the model, such as "the input of blocks.0.mlp.down", to the values seen there and to the error that
# rounding alone may cause in them.
_Recorded = dict[str, tuple[Tensor, float]]


def require_same_on_peers(world: World, data: Any) -> None:
    """Collective. Refuse a batch `data` that differs between the ranks of a tensor- or context-parallel group.

    The ranks of such a group are called *peers* in `world`, and must all work on the same samples.
    """
    if world.peers == 1:
        return
    distinct_batches = world.negotiate("compare the batch", (world.data_rank, digest_of([data])))
    if len(distinct_batches) > world.data_size:
        raise Refusal(
            "the ranks of a tensor- or context-parallel group have different batches.",
            "Divide data by the trainer's data_rank and data_size, and not by the rank; and draw only seeded numbers.",
        )


def require_same_as_unsplit(trial: Trial, task: TaskAdapter, compute: Callable[..., Any], batch: Any) -> None:
    """Collective. Refuse a model whose split forward differs from the unsplit one. A model is checked only once.

    Args:
        trial: Runs the model.
        task: The task whose code `compute` runs.
        compute: Runs the model, given the model and the `batch`.
        batch: This rank's batch.
    """
    engine = trial.engine
    if engine.is_split_checked:
        return

    def run(model: nn.Module, data: Any, _count: float) -> None:
        compute(model, data)

    runs: list[_Recorded] = []
    for is_off in (True, False):
        try:
            with trial.sandbox(task), without_dropout(engine.tree), _recording(engine.parallel, is_off) as recorded:
                trial.call(run, [batch], lambda samples: samples[0])
        except Inconclusive as reason:
            if is_off:
                return  # The user's code fails even unsplit, and the real run will report that.
            raise _refusal(trial, str(reason).partition(": ")[2]) from None
        runs.append(recorded)
    rounds_to_tf32 = engine.precision.uses_tf32 and not engine.precision.is_mixed
    tolerance = _TOLERANCE[engine.precision.name] * (10 if rounds_to_tf32 else 1)
    differing = next((place for place in runs[0] if not _agree(*runs[0][place], runs[1][place][0], tolerance)), None)
    if place := next(filter(None, engine.world.gather(differing)), None):
        raise _refusal(trial, f"{place} differs from the whole model's")
    # If no rank has divided its batch's tokens, for example because the sequences were too short, this check has proved
    # little. The model then stays marked as unchecked, so that the check runs again on the next batch.
    parallel = engine.parallel[0]
    engine.is_split_checked = not parallel.blocks or any(engine.world.gather(parallel.split.last_length))


@contextmanager
def without_dropout(tree: nn.Module) -> Iterator[None]:
    """Clear the `training` flags of the modules in `tree` inside the block, except in layers that keep statistics."""
    training = [module for module in tree.modules() if module.training and not hasattr(module, "running_mean")]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def _recording(models: list[ParallelModel], is_off: bool) -> Iterator[_Recorded]:
    """Record what `models[0]` computes while the context is open. If `is_off`, all `models` run unsplit meanwhile.

    Rounding errors grow with the model's depth, so only the first of each kind of block or layer is recorded.
    """
    parallel, recorded = models[0], _Recorded()
    names = {module: name for name, module in parallel.model.named_modules()}

    def record_block(block: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        before, after = (_features(parallel.split.whole(tree_leaves(value)[0])) for value in ((args, kwargs), output))
        rounding = 2 * torch.finfo(after.dtype).eps * float(after.float().norm())
        recorded.setdefault(f"what {names[block]} adds to its input", (after.float() - before.float(), rounding))

    def record_input(layer: nn.Module, args: Any) -> None:
        values = parallel.groups.tp.chunk(args[0], -1) if is_off else args[0]
        recorded.setdefault(f"the input of {names[layer]}", (_features(values).float(), 0.0))

    def record_output(_model: nn.Module, _args: Any, output: Any) -> None:
        for number, leaf in enumerate(tree_leaves(output)):
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                recorded.setdefault(f"output {number} of the model", (leaf.float(), 0.0))

    rowwise = [layer for layer in parallel.layers if not (layer.style.is_colwise or layer.style.is_whole_outside)]
    with ExitStack() as stack:
        for block in _first_of_each_kind(parallel.blocks, _kind_of_block):
            stack.enter_context(block.register_forward_hook(record_block, with_kwargs=True))
        # Under context parallelism, a layer gets all tokens in the unsplit run, but only some in the split run. So the
        # layers' inputs can be compared only without context parallelism.
        if parallel.groups.cp.size == 1:
            for layer in _first_of_each_kind(rowwise, _kind_of_layer):
                stack.enter_context(layer.module.register_forward_pre_hook(record_input))
        # The model's output is recorded only under the user's `engine.tp_plan`. Under the model's own plan, the logits
        # may be left for the loss to compute, and a hook that reads the output would force them to be computed here.
        if parallel.has_users_plan:
            stack.enter_context(parallel.model.register_forward_hook(record_output))
        for module in parallel.model.modules():  # With a key-value cache, the tokens would not be divided.
            if getattr(getattr(module, "config", None), "use_cache", False):
                stack.enter_context(mock.patch.object(module.config, "use_cache", False))
        for model in models:
            model.split.is_off = is_off
            stack.callback(setattr, model.split, "is_off", False)
        yield recorded


def _first_of_each_kind(items: list[Any], kind_of: Callable[[Any], Any]) -> list[Any]:
    return list({kind_of(item): item for item in reversed(items)}.values())


def _kind_of_block(block: nn.Module) -> Any:
    """Return a key that differs for blocks that may work differently: their layers' classes and attention windows."""
    return tuple((type(module), getattr(module, "sliding_window", None)) for module in block.modules())


def _kind_of_layer(layer: Any) -> Any:
    """Return a key for the role of a split layer: its parent's class, and its attribute name in that parent."""
    return type(layer.parent), layer.path.rpartition(".")[2]


def _features(values: Tensor) -> Tensor:
    """Return a copy of some features of all tokens, spread over the last dimension."""
    return values[..., :: -(-values.shape[-1] // _FEATURES)].clone()


def _agree(expected: Tensor, rounding: float, actual: Tensor, tolerance: float) -> bool:
    if expected.shape != actual.shape:
        return False
    expected, actual = expected.nan_to_num(0, 0, 0), actual.nan_to_num(0, 0, 0)
    return bool((expected - actual).norm() <= tolerance * expected.norm() + rounding)


def _refusal(trial: Trial, what: str) -> Refusal:
    config = trial.engine.config
    sizes = " and ".join(
        f"engine.{name}={vars(config)[name]}" for name in ("tp_size", "cp_size") if vars(config)[name] > 1
    )
    cure = "Use plain sharding for this model."
    if config.tp_plan:
        cure = (
            "Each colwise layer needs a rowwise one after it, and the code between them must work on a part of the "
            "features: take the number of heads from a tensor's size, and mark a fused layer as qkv_colwise."
        )
    return Refusal(f"{type(trial.engine.model).__name__} cannot run with {sizes}: {what}.", cure)
