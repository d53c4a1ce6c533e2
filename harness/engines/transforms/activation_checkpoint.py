"""Activation checkpointing without side effects.

A checkpointed block runs twice: the *first run* is in the forward, and the *recomputation* is in the backward. The
recomputation starts from the state that the first run started from, and its side effects are undone afterwards.

torch's `checkpoint` restores only torch's random generators. This module also restores buffers, plain attributes,
parameters that the block changes, `requires_grad`, forward hooks, and the generators of Python and NumPy.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from harness import seeding
from harness.compat.autograd_names import (
    copy_on_write,
    in_func_transform,
    no_torch_function,
    preserve_version,
    set_data,
    version_of,
)
from harness.compat.torch_names import buffer_slots, parameter_slots
from harness.engines.plain_state import shallow_copy
from harness.engines.transforms.replayed_hooks import ForwardHooks
from harness.engines.transforms.selective_checkpoint import SavedMatmuls
from harness.errors import Refusal

_TORCH_ATTRIBUTES = vars(nn.Module()).keys() - {"training"}  # nn.Module's bookkeeping, which snapshots leave alone


class MutableParam(Protocol):
    """A parameter that the model may change as it runs. `on_demand.bindings.ParamBinding` implements this."""

    parameter: Tensor

    @property
    def values(self) -> Tensor:
        """The tensor that the parameter points at now."""

    @property
    def is_changed(self) -> bool:
        """Whether the user's code has written to the values in this pass."""


class ModuleSnapshot:
    """The plain attributes, the buffers and the parameter objects of a module and all its descendants.

    Args:
        module: The outermost module to record.
        copies: Whether to copy buffers, containers and generators, so that changes inside them are undone too.
            Otherwise the snapshot records only which object each name refers to.
    """

    def __init__(self, module: nn.Module, copies: bool) -> None:
        self._copies = copies
        self._states = [
            (part, self._attributes(vars(part)), self._buffers(buffer_slots(part)), dict(parameter_slots(part).items()))
            for part in module.modules()
        ]

    def restore(self) -> None:
        """Put the recorded state back.

        With `copies`, the modules get new copies of the recorded values. So the record itself never changes, and can be
        restored again.
        """
        for module, attributes, buffers, parameters in self._states:
            current, slots = vars(module), buffer_slots(module)
            for name in current.keys() - attributes.keys() - _TORCH_ATTRIBUTES:
                del current[name]
            current.update(self._attributes(attributes))
            for name in set(slots.keys()) - buffers.keys():
                del slots[name]
            for name, buffer in self._buffers(buffers).items():
                slots[name] = buffer
            # Put the parameter objects back too, since torch.func.functional_call replaces them while it runs. Skip a
            # DTensor: it is a shard of a nested unit, and FSDP2 itself swaps it for the unsharded parameter and back.
            for name, parameter in parameters.items():
                if not isinstance(parameter, DTensor):
                    parameter_slots(module)[name] = parameter

    def _attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        names = attributes.keys() - _TORCH_ATTRIBUTES
        return {name: shallow_copy(attributes[name]) if self._copies else attributes[name] for name in names}

    def _buffers(self, buffers: Any) -> dict[str, Tensor | None]:
        return {
            name: copy_on_write(buffer) if self._copies and buffer is not None else buffer
            for name, buffer in buffers.items()
        }


class ActivationCheckpointer:
    """Calls the blocks of one engine under activation checkpointing.

    Args:
        device: The device whose random generator must be replayed.
        notes: Messages for the user. One is appended for each module that cannot be recomputed.

    Attributes:
        exempt: The modules that run without checkpointing, because they use `torch.func`.
    """

    def __init__(self, device: torch.device, notes: list[str]) -> None:
        self._device, self._notes = device, notes
        self._originals: dict[MutableParam, Tensor] | None = None  # set only during a block's first run
        self.exempt: set[nn.Module] = set()
        self._hooks: dict[nn.Module, ForwardHooks] = {}  # as each block's latest call found them

    def call(
        self, module: nn.Module, keep_matmuls: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Return `forward(*args, **kwargs)`, whose activations are dropped and then recomputed in backward.

        Args:
            module: The block whose state a recomputation must start from.
            keep_matmuls: Whether to keep the results of matrix products, and recompute only the rest.
            forward: The block's forward.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Raises:
            Refusal: The block changes a tensor argument in place.
        """
        if not torch.is_grad_enabled() or module in self.exempt or in_func_transform():
            return forward(*args, **kwargs)
        hooks = self._hooks[module] = ForwardHooks(module, self._hooks.get(module))
        replay = _Replay(module, hooks, self._device)
        # The block may change an argument such as a list, so the recomputation needs a copy. `saved` has the copies by
        # position or keyword. Tensors are left out, since `checkpoint` keeps and checks them itself.
        saved = {
            key: shallow_copy(arg) for key, arg in [*enumerate(args), *kwargs.items()] if not isinstance(arg, Tensor)
        }
        matmuls = SavedMatmuls() if keep_matmuls else nullcontext()

        def run(*run_args: Any) -> Any:
            run_kwargs = kwargs
            if replay.is_active:
                restored = {key: shallow_copy(arg) for key, arg in saved.items()}
                run_args = tuple(restored.get(position, arg) for position, arg in enumerate(run_args))
                run_kwargs = {name: restored.get(name, arg) for name, arg in kwargs.items()}
            with matmuls, nullcontext() if replay.is_active else hooks.watching():
                return forward(*run_args, **run_kwargs)

        versions = [(arg, version_of(arg)) for arg in (*args, *kwargs.values()) if type(arg) is Tensor]
        try:
            output = checkpoint(
                run,
                *args,
                use_reentrant=False,
                preserve_rng_state=False,
                context_fn=lambda: (self._recording(replay.originals), replay),
            )
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):  # torch.func says this under checkpointing
                raise
        else:
            if any(version_of(tensor) != version for tensor, version in versions):
                raise Refusal(
                    f"{type(module).__name__} changes its input in place, and activation checkpointing needs it again.",
                    "Write x = x + y for x += y, and inplace=False; or set engine.activation_checkpointing=false.",
                )
            return output
        # The block uses torch.func. Undo the failed attempt, and run the block plainly from now on.
        self.exempt.add(module)
        self._notes.append(f"{type(module).__name__} is not recomputed, as torch.func cannot run under checkpointing")
        replay.rewind()
        return forward(*args, **kwargs)

    def before_change(self, binding: MutableParam) -> None:
        """Save the values of `binding` for the recomputation. The engine calls this before a block may change them."""
        if self._originals is not None and binding not in self._originals:
            self._originals[binding] = binding.values.clone()

    @contextmanager
    def _recording(self, originals: dict[MutableParam, Tensor]) -> Iterator[None]:
        """Enclose a first run, and fill `originals` with the earlier values of the parameters that it changes."""
        outer, self._originals = self._originals, originals
        try:
            yield
        finally:
            self._originals = outer
            for binding in list(originals):
                if not binding.is_changed:
                    del originals[binding]


class _Replay:
    """The context in which a block is recomputed. Build it just before the block's first run.

    Entering the context rewinds the block to its state before the first run, and leaving it restores the later state. A
    double backward enters the context twice.
    """

    def __init__(self, module: nn.Module, hooks: ForwardHooks, device: torch.device) -> None:
        self.originals: dict[MutableParam, Tensor] = {}  # the earlier values of parameters that the first run changed
        self.is_active = False
        self._module, self._device = module, device
        self._start, self._hooks = ModuleSnapshot(module, copies=True), hooks
        # A loss may freeze parameters for one forward only, as a GAN's loss does with the discriminator.
        with no_torch_function():
            self._requires_grad = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
        self._restore_generators = seeding.snapshot(device)
        self._undo = ExitStack()

    def rewind(self) -> None:
        """Put the block and the random generators into the state that the first run found."""
        self._start.restore()
        self._restore_generators()
        for binding, values in self.originals.items():
            _set_values(binding, values.clone())

    def __enter__(self) -> None:
        self._undo.callback(ModuleSnapshot(self._module, copies=False).restore)
        self._undo.callback(seeding.snapshot(self._device))
        for binding in self.originals:
            self._undo.callback(_set_values, binding, binding.values)
            self._undo.enter_context(preserve_version(binding.parameter))
        self.rewind()
        self._undo.enter_context(self._hooks.replaying())
        with no_torch_function():
            toggled = [parameter for parameter, flag in self._requires_grad if parameter.requires_grad != flag]
        _toggle_requires_grad(toggled)
        self._undo.callback(_toggle_requires_grad, toggled)
        self.is_active = True

    def __exit__(self, *_: Any) -> None:
        self.is_active = False
        self._undo.close()


def _toggle_requires_grad(parameters: list[nn.Parameter]) -> None:
    with no_torch_function():
        for parameter in parameters:
            parameter.requires_grad = not parameter.requires_grad


def _set_values(binding: MutableParam, values: Tensor) -> None:
    with no_torch_function():
        set_data(binding.parameter, values)
