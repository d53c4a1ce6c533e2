"""Building the model from a seed, either whole on every rank or with its parameters on the meta device.

A small model is built whole. A large one is built *deferred*: its constructor is traced and allocates nothing (see
`deferred.py`), and the values are computed once an engine has sharded the model. If the constructor cannot be deferred,
rank 0 builds the model and broadcasts the values. All three ways give the same weights for the same seed (see
`seeded.py`).
"""

import contextlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness import seeding
from harness.compat.autograd_names import repoint
from harness.distributed.world import World
from harness.engines.boxes import Region
from harness.engines.gradient_hooks import has_hooks
from harness.engines.shards import Shard
from harness.errors import Refusal, first_line
from harness.init import deferred
from harness.init.seeded import SeededInit
from harness.liveness import heartbeat

Factory = Callable[[], nn.Module]
LARGE = 50_000_000  # the parameter count from which init.mode=auto defers the construction
_BROADCAST_ELEMENTS = 2**21  # bounds the memory that a receiving rank needs beside its shard


@dataclass
class Construction:
    """A built model, and the means to compute the parameter values that it still lacks.

    Attributes:
        model: The model.
        how: How the model was built, as a phrase for the summary that is printed when a run starts.
        pending: The names of the parameters that are on the meta device until `fill` is called.
        compute: Given the name of a pending parameter, returns that parameter's unsharded values.
        main_only: Whether only rank 0 can call `compute`.
    """

    model: nn.Module
    how: str = "built on every rank"
    pending: set[str] = field(default_factory=set)
    compute: Callable[[str], Tensor] | None = None
    main_only: bool = False

    def fill(self, shards: list[Shard], world: World) -> None:
        """Collective. Give values to each of `shards` whose parameter is pending.

        In each round, every rank of `world` computes a different parameter and broadcasts it. So a rank holds at most
        one whole parameter at a time. Under `main_only`, rank 0 holds all parameters, and broadcasts one in each round.
        """
        shards = [shard for shard in shards if shard.name in self.pending]
        per_round = 1 if self.main_only else world.size
        for first in range(0, len(shards), per_round):
            batch = shards[first : first + per_round]
            values = self.compute(batch[world.rank].name) if self.compute and world.rank < len(batch) else None
            for source, shard in enumerate(batch):
                _broadcast_into(shard, values if source == world.rank else None, source, world)
            del values


def construct(factory: Factory, seed: int, mode: str, world: World) -> Construction:
    """Collective. Build the model whole or deferred, as `mode` says. If it cannot be deferred, rank 0 builds it.

    Args:
        factory: Builds the model.
        seed: The run's seed.
        mode: `init.mode`: "eager" builds the model whole, "meta" defers it, and "auto" defers it if it is large.
        world: The job's ranks.

    Raises:
        Refusal: The model cannot be trained under sharding; see `build_whole`.
    """
    if mode != "meta":
        with contextlib.suppress(_TooLarge):
            return Construction(build_whole(factory, seed, LARGE if mode == "auto" else None))
    obstacle = None
    try:
        construction = build_deferred(factory, seed)
    except Refusal:
        raise
    except (deferred.CannotDefer, Exception) as error:  # a bug in the constructor will recur when rank 0 builds it
        obstacle = first_line(error)
    if obstacle := next(filter(None, world.gather(obstacle)), None):
        return _build_on_main(factory, seed, world, f"its constructor cannot be deferred: {obstacle}")
    return construction


def construct_locally(factory: Factory, seed: int) -> Construction:
    """Build a model with `factory` and `seed`, with no collective call.

    The model is deferred if it is large and its constructor allows that. Otherwise it is built whole.
    """
    with contextlib.suppress(_TooLarge):
        return Construction(build_whole(factory, seed, LARGE))
    # No error is lost here: a bug in the constructor will be raised again by the whole build below.
    with contextlib.suppress(deferred.CannotDefer, Exception):
        return build_deferred(factory, seed)
    return Construction(build_whole(factory, seed))


def build_whole(factory: Factory, seed: int, limit: int | None = None) -> nn.Module:
    """Build the model with real tensors, by calling `factory` after seeding the random generators from `seed`.

    Raises:
        Refusal: The result is not a module, or has lazy or non-float parameters, or two parameters on the same memory.
        _TooLarge: A `limit` is given, and the model has reached that many parameter elements.
    """
    sizes: dict[int, int] = {}  # by the parameter's id, since a tied parameter is registered several times

    def count(_module: nn.Module, _name: str, param: Tensor) -> None:
        heartbeat()
        if limit and not isinstance(param, nn.UninitializedParameter):
            sizes.setdefault(id(param), param.numel())
            if sum(sizes.values()) >= limit:
                raise _TooLarge

    seeding.seed_all(seeding.derive(seed, "init"))
    with nn.modules.module.register_module_parameter_registration_hook(count), SeededInit():
        model = _checked(factory())
    # Count once more, since the hook `count` is not called for layers that the constructor makes with `deepcopy`.
    if limit and sum(param.numel() for param in model.parameters()) >= limit:
        raise _TooLarge
    _refuse_shared_memory({name: param.data_ptr() for name, param in model.named_parameters() if param.data_ptr()})
    return model


def build_deferred(factory: Factory, seed: int) -> Construction:
    """Build the model with meta parameters, and trace `factory` so that each parameter can be computed later.

    The computed values equal those that `build_whole` gives for the same `seed`.

    Raises:
        CannotDefer: The constructor does something that cannot be traced.
        Refusal: As for `build_whole`.
    """
    seeding.seed_all(seeding.derive(seed, "init"))
    model, trace, views = deferred.record(lambda: _checked(factory()))
    _refuse_shared_memory({name: (view.storage, view.offset) for name, view in views.items() if all(view.size)})
    return Construction(model, "sharded first, then filled", set(views), lambda name: trace.compute(views[name]))


class _TooLarge(BaseException):
    """Aborts the build of a large model. It is not an Exception, so that a constructor's `except` cannot swallow it."""


def _checked(model: nn.Module) -> nn.Module:
    """Return what a factory has built, or refuse it if it cannot be trained."""
    if not isinstance(model, nn.Module):
        raise Refusal(f"model._target_ built a {type(model).__name__}, but it must build an nn.Module.")
    for name, param in model.named_parameters():
        if isinstance(param, nn.UninitializedParameter):
            raise Refusal(f"{name} is a lazy parameter with no shape yet.", "Give its layer explicit sizes.")
        if not param.is_floating_point():
            raise Refusal(f"the parameter {name} is {param.dtype}.", "Only floats can train; make it a buffer.")
    return model


def _refuse_shared_memory(addresses: dict[str, object]) -> None:
    first_at: dict[object, str] = {}
    for name, address in addresses.items():
        if first_at.setdefault(address, name) != name:
            raise Refusal(
                f"{first_at[address]} and {name} are two parameters on the same memory, which sharding would untie.",
                "Tie them as one: a.weight = b.weight.",
            )


def _build_on_main(factory: Factory, seed: int, world: World, reason: str) -> Construction:
    """Collective. Have rank 0 build the model and keep its values. All ranks get the model with meta parameters.

    `reason` says why the model could not be deferred.
    """
    how = f"built by rank 0 alone and handed out, as {reason}"
    model, values = _build_and_move_to_meta(factory, seed) if world.is_main else (nn.Module(), {})
    pickled = world.broadcast_from_main(lambda: _pickled(model))
    if pickled is None:
        # Without a pickle, each rank has to run the constructor itself. The ranks of a machine take turns, and each
        # drops the values that it has built, so that the machine does not hold a whole model for every rank.
        how = f"built by one rank at a time, as it cannot be pickled and {reason}"
        for turn in range(max(world.gather(world.local_size))):
            if turn == world.local_rank and not world.is_main:
                model = _build_and_move_to_meta(factory, seed)[0]
            world.checked_barrier("build the model")
    elif not world.is_main:
        model = pickle.loads(pickled)
    return Construction(model, how, set(dict(model.named_parameters())), values.pop, main_only=True)


def _build_and_move_to_meta(factory: Factory, seed: int) -> tuple[nn.Module, dict[str, Tensor]]:
    """Return the model with its parameters on the meta device, and the values that they had, by name."""
    model = build_whole(factory, seed)
    values = {name: param.detach() for name, param in model.named_parameters()}
    for param in model.parameters():
        repoint(param, param.detach().to("meta"))
    return model, values


def _pickled(model: nn.Module) -> bytes | None:
    """Return the model's pickle, or None if pickle cannot reproduce the model."""
    if any(has_hooks(param) or type(param) is not nn.Parameter for param in model.parameters()):
        return None  # pickle would silently drop the hooks and the subclass
    try:
        return pickle.dumps(model)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return None


def _broadcast_into(shard: Shard, values: Tensor | None, source: int, world: World) -> None:
    """Collective. Broadcast a parameter's `values` from the rank `source` in chunks. Each rank fills its `shard`."""
    flat = None if values is None else values.reshape(-1)
    total = shard.shape.numel()
    with shard.writing() as own:
        for start in range(0, total, _BROADCAST_ELEMENTS):
            stop = min(start + _BROADCAST_ELEMENTS, total)
            chunk = torch.empty(stop - start) if flat is None else flat[start:stop].float().contiguous()
            chunk = chunk.to(world.device)
            dist.broadcast(chunk, source)
            shard.region.fill(own, Region.of_range(shard.shape, start, stop), chunk)
            heartbeat()
