"""The private names of torch that it takes to change a parameter's values and keep the parameter itself."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from harness.compat.torch_names import disable_dispatch_modes

Function = TypeVar("Function", bound=Callable[..., Any])

no_torch_function: Any = torch._C.DisableTorchFunctionSubclass  # a context in which subclasses intercept nothing
version_kept: Any = torch.autograd._unsafe_preserve_version_counter  # a context that hides changes from autograd
graph_task_id: Callable[[], int] = torch._C._current_graph_task_id  # of the backward that is running, or -1
in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active  # such as vmap or func.grad
storage_users: Callable[[int], int] = torch._C._storage_Use_Count  # how many tensors share the storage with this id
storage_id_of: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]

# The same as `.data` and `._version`, whatever a subclass makes of them.
get_data: Callable[[Tensor], Tensor] = Tensor.data.__get__  # type: ignore[attr-defined]
set_data: Callable[[Tensor, Tensor], None] = Tensor.data.__set__  # type: ignore[attr-defined]
version_of: Callable[[Tensor], int] = Tensor._version.__get__  # type: ignore[attr-defined]
# What `register_hook` and `register_post_accumulate_grad_hook` have filled: each a live dict, or None.
hook_tables: Callable[[Tensor], tuple[Any, Any]] = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def adopt_hooks(parameter: Tensor, tables: tuple[Any, Any]) -> None:
    """Give a parameter these `hook_tables`. The handles that remove hooks from them still work."""
    if tables[0] is not None:
        parameter._backward_hooks = tables[0]
    if tables[1] is not None:
        parameter._post_accumulate_grad_hooks = tables[1]


def repoint(parameter: Tensor, values: Tensor) -> None:
    """`parameter.data = values`, which torch itself refuses to or from the meta device."""
    if parameter.is_meta == values.is_meta:
        set_data(parameter, values)
        return
    tables = hook_tables(parameter)
    torch._C._swap_tensor_impl(parameter, nn.Parameter(values, parameter.requires_grad))
    adopt_hooks(parameter, tables)


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy. That of a large tensor takes no memory until one of the two is written to."""
    if tensor.numel() > 2**16:
        try:
            return tensor._lazy_clone()
        except RuntimeError:  # memory that torch does not own, such as NumPy's
            pass
    return tensor.clone()


def never_compiled(function: Function) -> Function:
    """Keep `torch.compile` out of a function and all that it calls. Unlike `torch.compiler.disable`, it is free."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def outside_modes() -> AbstractContextManager[Any]:
    """For an engine's work in the middle of the user's code, whose modes and transforms must not apply to it."""
    if torch.is_inference_mode_enabled() or in_func_transform() or torch._C._len_torch_dispatch_stack():
        return _outside_all_modes()
    return _WithoutAutograd()


@contextmanager
def _outside_all_modes() -> Iterator[None]:
    with torch.inference_mode(False), torch._C._DisableFuncTorch(), disable_dispatch_modes(), _WithoutAutograd():
        yield


class _WithoutAutograd:
    """`no_grad` with autocast off, for less than torch's own contexts cost. It is entered at every gather."""

    def __enter__(self) -> None:
        self._had_grad, self._no_autocast = torch.is_grad_enabled(), torch._C._DisableAutocast()
        self._no_autocast.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        torch._C._set_grad_enabled(self._had_grad)
        self._no_autocast.__exit__(*error)
