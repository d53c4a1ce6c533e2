"""The private names of torch that let an engine swap a Parameter's values without replacing the Parameter object."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from harness.compat.torch_names import disable_dispatch_modes

Function = TypeVar("Function", bound=Callable[..., Any])

no_torch_function: Any = torch._C.DisableTorchFunctionSubclass  # a context in which tensor subclasses intercept nothing
preserve_version: Any = torch.autograd._unsafe_preserve_version_counter  # a context that hides writes from autograd
graph_task_id: Callable[[], int] = torch._C._current_graph_task_id  # the id of the running backward, or -1
in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active  # inside vmap, func.grad and the like
storage_use_count: Callable[[int], int] = torch._C._storage_Use_Count  # the reference count of the storage with this id
storage_id_of: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]

# Access to `.data` and `._version` that bypasses a subclass's overrides of those properties.
get_data: Callable[[Tensor], Tensor] = Tensor.data.__get__  # type: ignore[attr-defined]
set_data: Callable[[Tensor, Tensor], None] = Tensor.data.__set__  # type: ignore[attr-defined]
version_of: Callable[[Tensor], int] = Tensor._version.__get__  # type: ignore[attr-defined]
# A tensor's two live dicts of hooks, from `register_hook` and `register_post_accumulate_grad_hook`. Either may be None.
hook_tables: Callable[[Tensor], tuple[Any, Any]] = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def adopt_hooks(parameter: Tensor, tables: tuple[Any, Any]) -> None:
    """Give `parameter` the `tables` that `hook_tables` returned for another tensor. The hooks' handles still work."""
    if tables[0] is not None:
        parameter._backward_hooks = tables[0]
    if tables[1] is not None:
        parameter._post_accumulate_grad_hooks = tables[1]


def repoint(parameter: Tensor, values: Tensor) -> None:
    """Set `parameter.data` to `values`, even to or from the meta device, where torch refuses that assignment."""
    if parameter.is_meta == values.is_meta:
        set_data(parameter, values)
        return
    tables = hook_tables(parameter)
    torch._C._swap_tensor_impl(parameter, nn.Parameter(values, parameter.requires_grad))
    adopt_hooks(parameter, tables)


def copy_on_write(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor`. If `tensor` is large, the two share their memory until either is written to."""
    if tensor.numel() > 2**16:
        with suppress(RuntimeError):  # raised for memory that torch does not own, such as NumPy's
            return tensor._lazy_clone()
    return tensor.clone()


def never_compiled(function: Function) -> Function:
    """Keep `torch.compile` out of `function` and all that it calls, and return the function itself.

    Unlike `torch.compiler.disable`, this adds no wrapper, and so costs nothing for each call.
    """
    eval_frame: Any = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def outside_modes() -> AbstractContextManager[Any]:
    """Return a context for an engine's own work in the middle of the user's code.

    The context switches off autograd, autocast, inference mode, `torch.func` transforms and dispatch modes.
    """
    if torch.is_inference_mode_enabled() or in_func_transform() or torch._C._len_torch_dispatch_stack():
        return _outside_all_modes()
    return _WithoutAutograd()


@contextmanager
def _outside_all_modes() -> Iterator[None]:
    with torch.inference_mode(False), torch._C._DisableFuncTorch(), disable_dispatch_modes(), _WithoutAutograd():
        yield


class _WithoutAutograd:
    """`no_grad` with autocast off. It is entered at every unshard, and is cheaper than torch's two contexts."""

    def __enter__(self) -> None:
        self._had_grad = torch.is_grad_enabled()
        self._no_autocast = torch._C._DisableAutocast()
        self._no_autocast.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        torch._C._set_grad_enabled(self._had_grad)
        self._no_autocast.__exit__(*error)
