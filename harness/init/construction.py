"""Building the model for a seed: whole on every rank, or as a skeleton whose shards are filled after wrapping."""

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
from harness.engines.layout import list_parameters
from harness.engines.shards import Shard
from harness.errors import Refusal, first_line
from harness.init import deferred
from harness.init.seeded import SeededInit
from harness.pulse import heartbeat

Factory = Callable[[], nn.Module]
LARGE = 50_000_000  # parameters, from which init.mode=auto shards first
_SEND_ELEMENTS = 2**21


@dataclass
class Construction:
    """A built model, `how` it was built, and the way to the values that it still lacks."""

    model: nn.Module
    how: str
    pending: set[str] = field(default_factory=set)  # the parameters that are still on the meta device
    compute: Callable[[str], Tensor] | None = None  # their values
    main_only: bool = False  # whether rank 0 alone can call `compute`

    def fill(self, shards: list[Shard], world: World) -> None:
        """Collective. Give the pending ones among `shards` their values. Ranks take turns to compute them."""
        shards = [shard for shard in shards if shard.name in self.pending]
        makers = 1 if self.main_only else world.size
        for first in range(0, len(shards), makers):
            turn = shards[first : first + makers]
            own = self.compute(turn[world.rank].name) if self.compute and world.rank < len(turn) else None
            for maker, shard in enumerate(turn):
                _hand_out(own if maker == world.rank else None, maker, shard, world)
            del own


def construct(factory: Factory, seed: int, mode: str, world: World) -> Construction:
    """Collective. Build the model in the way that `init.mode` asks for, or the nearest that its constructor allows."""
    if mode != "meta":
        try:
            return Construction(build_whole(factory, seed, LARGE if mode == "auto" else None), "built on every rank")
        except _TooLarge:
            pass
    try:
        recorded, obstacle = build_deferred(factory, seed), None
    except Refusal:
        raise
    except (deferred.CannotDefer, Exception) as error:  # a real bug is raised again by the build below
        recorded, obstacle = None, first_line(error)
    obstacle = next(filter(None, world.gather(obstacle)), None)
    if recorded is not None and obstacle is None:
        return recorded
    return _build_on_main(factory, seed, world, f"its constructor cannot be deferred: {obstacle}")


def construct_alone(factory: Factory, seed: int) -> Construction:
    """Without the other ranks: deferred if the model is large and its constructor allows that, and otherwise whole."""
    with contextlib.suppress(_TooLarge):
        return Construction(build_whole(factory, seed, LARGE), "built on every rank")
    with contextlib.suppress(deferred.CannotDefer, Exception):  # a real bug is raised again by the build below
        return build_deferred(factory, seed)
    return Construction(build_whole(factory, seed), "built on every rank")


def build_whole(factory: Factory, seed: int, limit: int | None = None) -> nn.Module:
    """Build the model with real tensors. With a `limit`, give up once it has that many parameters."""
    seen: dict[int, int] = {}
    total = 0

    def count(_module: nn.Module, _name: str, parameter: Tensor) -> None:
        nonlocal total
        heartbeat()
        if not isinstance(parameter, nn.UninitializedParameter) and id(parameter) not in seen:
            total += seen.setdefault(id(parameter), parameter.numel())
        if limit and total >= limit:
            raise _TooLarge

    seeding.seed_all(seeding.derive(seed, "init"))
    with nn.modules.module.register_module_parameter_registration_hook(count), SeededInit():
        model = _checked(factory())
    if limit and sum(parameter.numel() for parameter in model.parameters()) >= limit:  # layers made by deepcopy
        raise _TooLarge
    _refuse_shared_memory({name: it.data_ptr() for name, it in model.named_parameters() if it.data_ptr()})
    return model


def build_deferred(factory: Factory, seed: int) -> Construction:
    """Build the model with parameters on the meta device, and a recording from which to compute them."""
    seeding.seed_all(seeding.derive(seed, "init"))
    model, tape, views = deferred.record(lambda: _checked(factory()))
    _refuse_shared_memory({name: (view.storage, view.offset) for name, view in views.items() if all(view.size)})
    return Construction(model, "sharded first, then filled", set(views), lambda name: tape.compute(views[name]))


class _TooLarge(BaseException):
    """Not an Exception, so that a constructor's own `except` does not swallow it."""


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise Refusal(f"model._target_ built a {type(model).__name__}, but it must build an nn.Module.")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise Refusal(f"{name} is a lazy parameter with no shape yet.", "Give its layer explicit sizes.")
        if not parameter.is_floating_point():
            raise Refusal(f"the parameter {name} is {parameter.dtype}.", "Only floats can train; make it a buffer.")
    return model


def _refuse_shared_memory(addresses: dict[str, object]) -> None:
    first: dict[object, str] = {}
    for name, address in addresses.items():
        if first.setdefault(address, name) != name:
            raise Refusal(
                f"{first[address]} and {name} are two parameters on the same memory, which sharding would untie.",
                "Tie them as one: a.weight = b.weight.",
            )


def _build_on_main(factory: Factory, seed: int, world: World, reason: str) -> Construction:
    def strip() -> tuple[nn.Module, dict[str, Tensor]]:
        model = build_whole(factory, seed)
        params = list_parameters(model)
        values = {param.name: param.tensor.detach() for param in params}
        for param in params:
            repoint(param.tensor, param.tensor.detach().to("meta"))
        return model, values

    def pickled() -> bytes | None:
        if any(has_hooks(it) or type(it) is not nn.Parameter for it in model.parameters()):
            return None  # pickle would drop the hooks and the class without a word
        try:
            return pickle.dumps(model)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
            return None

    how = f"built by rank 0 alone and handed out, as {reason}"
    model, values = strip() if world.is_main else (nn.Module(), {})
    skeleton = world.broadcast_from_main(pickled)
    if skeleton is None:  # the others need the modules at least: one rank a machine at a time builds and drops them
        how = f"built by one rank at a time, as it cannot be pickled and {reason}"
        for turn in range(max(world.gather(world.local_size))):
            model = strip()[0] if turn == world.local_rank and not world.is_main else model
            world.checked_barrier("build the model")
    elif not world.is_main:
        model = pickle.loads(skeleton)
    return Construction(model, how, {name for name, _ in model.named_parameters()}, values.pop, main_only=True)


def _hand_out(values: Tensor | None, maker: int, shard: Shard, world: World) -> None:
    flat, total = None if values is None else values.reshape(-1), shard.shape.numel()
    for start in range(0, total, _SEND_ELEMENTS):
        count = min(_SEND_ELEMENTS, total - start)
        piece = torch.empty(count) if flat is None else flat[start : start + count].float().contiguous()
        piece = piece.to(world.device)
        dist.broadcast(piece, maker)
        shard.region.fill(shard.values, Region.of_range(shard.shape, start, start + count), piece)
        heartbeat()
