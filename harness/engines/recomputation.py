"""Activation checkpointing that leaves no trace: a recomputation starts from what the first run found, and is undone.

torch's own restores only its generators. Here the same goes for buffers, plain attributes, parameters that the block
changes, and the generators of Python and NumPy.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from harness import seeding
from harness.compat.autograd_names import copy_on_write, in_func_transform, no_torch_function, set_data, version_kept
from harness.compat.torch_names import buffer_slots, parameter_slots
from harness.engines.kept_products import KeptProducts
from harness.engines.plain_state import copied

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}  # the attributes that every module has


class Binding(Protocol):
    """A parameter that the model may change as it runs, as the on-demand schedule follows it."""

    parameter: Tensor

    @property
    def values(self) -> Tensor:
        """What the parameter points at now."""

    @property
    def is_changed(self) -> bool:
        """Whether the user's code has written to the values in this pass."""


class ModuleSnapshot:
    """The buffers and plain attributes of a module and all below it, and which tensors stand in as its parameters."""

    def __init__(self, module: nn.Module, copies: bool) -> None:
        """If it `copies`, later changes inside buffers, containers and generators do not reach it."""
        self._copies = copies
        self._parts = [
            (it, self._attributes(vars(it)), self._buffers(buffer_slots(it)), dict(parameter_slots(it).items()))
            for it in module.modules()
        ]

    def restore(self) -> None:
        """Put it back. A snapshot that copies does so here too, and can be restored again."""
        for module, attributes, buffers, parameters in self._parts:
            own, slots = vars(module), buffer_slots(module)
            for name in own.keys() - attributes.keys() - _TORCHS_OWN:
                del own[name]
            own.update(self._attributes(attributes))
            for name in set(slots.keys()) - buffers.keys():
                del slots[name]
            for name, buffer in self._buffers(buffers).items():
                slots[name] = buffer
            for name, parameter in parameters.items():  # torch.func.functional_call swaps them for a while
                parameter_slots(module)[name] = parameter

    def _attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        own = {name: attributes[name] for name in attributes.keys() - _TORCHS_OWN}
        return {name: copied(it) for name, it in own.items()} if self._copies else own

    def _buffers(self, buffers: Any) -> dict[str, Tensor | None]:
        return {name: copy_on_write(it) if self._copies and it is not None else it for name, it in buffers.items()}


class Recomputation:
    """Calls functions under checkpointing. The engine tells it of parameters that are about to change."""

    def __init__(self, device: torch.device, notes: list[str]) -> None:
        """It adds to `notes` when a module turns out to be one that cannot be recomputed."""
        self._device, self._notes = device, notes
        self._originals: dict[Binding, Tensor] | None = None  # while a first run is under way
        self.exempt: set[nn.Module] = set()  # those that use torch.func

    def call(
        self, module: nn.Module, keeps_products: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """`forward(*args, **kwargs)`, with its activations dropped and recomputed in backward."""
        if not torch.is_grad_enabled() or module in self.exempt or in_func_transform():
            return forward(*args, **kwargs)
        replay = _Replay(module, self._device)
        # The block may change a list that it is given. Tensors are kept, and checked, by `checkpoint` itself.
        found = {key: copied(it) for key, it in [*enumerate(args), *kwargs.items()] if not isinstance(it, Tensor)}

        products = KeptProducts() if keeps_products else nullcontext()

        def run(*given: Any) -> Any:
            if not replay.is_active:
                with products:
                    return forward(*given, **kwargs)
            again = {key: copied(it) for key, it in found.items()}
            given = tuple(again.get(position, it) for position, it in enumerate(given))
            with products:
                return forward(*given, **{name: again.get(name, it) for name, it in kwargs.items()})

        try:
            return checkpoint(
                run,
                *args,
                use_reentrant=False,
                preserve_rng_state=False,
                context_fn=lambda: (self._recording(replay.originals), replay),
            )
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):
                raise
        self.exempt.add(module)
        self._notes.append(f"{type(module).__name__} is not recomputed, as torch.func cannot run under checkpointing")
        replay.rewind()
        return forward(*args, **kwargs)

    def before_change(self, binding: Binding) -> None:
        """Keep the values that the first run found."""
        if self._originals is not None and binding not in self._originals:
            self._originals[binding] = binding.values.clone()

    @contextmanager
    def _recording(self, originals: dict[Binding, Tensor]) -> Iterator[None]:
        outer, self._originals = self._originals, originals
        try:
            yield
        finally:
            self._originals = outer
            for binding in [binding for binding in originals if not binding.is_changed]:
                del originals[binding]


class _Replay:
    """The context of a recomputation. Double backward enters it twice."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.originals: dict[Binding, Tensor] = {}
        self._module, self._device, self._start = module, device, ModuleSnapshot(module, copies=True)
        self._put_back_generators = seeding.snapshot(device)
        self._undo, self.is_active = ExitStack(), False

    def rewind(self) -> None:
        self._start.restore()
        self._put_back_generators()
        for binding, values in self.originals.items():
            _point(binding, values.clone())

    def __enter__(self) -> None:
        self._undo.callback(ModuleSnapshot(self._module, copies=False).restore)
        self._undo.enter_context(seeding.preserved(self._device))
        for binding in self.originals:
            self._undo.callback(_point, binding, binding.values)
            self._undo.enter_context(version_kept(binding.parameter))
        self.rewind()
        self.is_active = True

    def __exit__(self, *_: Any) -> None:
        self.is_active = False
        self._undo.close()


def _point(binding: Binding, values: Tensor) -> None:
    with no_torch_function():
        set_data(binding.parameter, values)
