"""The private names of torch that the harness needs, each under a name of ours. torch has no public form of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch._dynamo  # any optimizer imports it; doing so here lets forked ranks inherit it
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

# Nested containers of tensors.
tree_flatten, tree_unflatten, tree_leaves = _pytree.tree_flatten, _pytree.tree_unflatten, _pytree.tree_leaves
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only

# One kernel launch for a list of tensors.
foreach_copy_, foreach_lerp_, foreach_mul_ = torch._foreach_copy_, torch._foreach_lerp_, torch._foreach_mul_
foreach_norm = torch._foreach_norm
flatten_tensors = torch._C._nn.flatten_dense_tensors  # `cat` of the flattened tensors

# torch renamed these after 2.11.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

NormBase = nn.modules.batchnorm._NormBase  # of the BatchNorm and InstanceNorm classes
BatchNorm = nn.modules.batchnorm._BatchNorm
StorageInfo = _StorageInfo  # pickled into every DCP folder, and so part of its file format

# What a tensor subclass with no storage needs.
disable_dispatch_modes = _disable_current_modes
make_wrapper_subclass = Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
SHALLOW_COPY_CHECK = torch.ops.aten._has_compatible_shallow_copy_type.default  # run by an assignment to `.data`

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

FSDP_PACKAGE = "torch.distributed.fsdp."
_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_STATE_DICT_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def schema_of(operator: Any) -> Any:
    """An operator's arguments and results, with which of them it writes to."""
    return operator._schema


def storage_id(storage: torch.UntypedStorage) -> int:
    """What tells storages apart, even those on the meta device, whose addresses are all 0."""
    return storage._cdata


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters, with those that are None. Writing here runs none of `setattr`'s checks or hooks."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    """The same for its buffers."""
    return module._buffers


def module_slots(module: nn.Module) -> dict[str, Any]:
    """The same for its children."""
    return module._modules


def hook_tables_of(module: nn.Module) -> dict[str, dict[int, Any]]:
    """The module's tables of hooks, by the names of their attributes. A scripted module may have none."""
    return {name: vars(module)[name] for name in (*_CALL_HOOKS, *_STATE_DICT_HOOKS) if name in vars(module)}


def module_hooks(module: nn.Module) -> list[Any]:
    """The hooks that run when the module is called or differentiated, with those that all modules have."""
    everywhere = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks
    return [hook for table in (*(getattr(module, it) for it in _CALL_HOOKS), *everywhere) for hook in table.values()]


def is_hook_from(hook: Any, *packages: str) -> bool:
    """Whether a hook was defined in one of these packages."""
    return str(getattr(hook, "__module__", "")).startswith(packages)


def has_own_state_dict(module: nn.Module) -> bool:
    """Whether the module has hooks or methods of its own for saving or loading. torch's own do not count."""
    hooks = (hook for name in _STATE_DICT_HOOKS for hook in getattr(module, name).values())
    methods = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", "get_extra_state")
    ordinary = (nn.Module, NormBase, nn.InstanceNorm1d)
    return any(not is_hook_from(hook, FSDP_PACKAGE) for hook in hooks) or any(
        all(getattr(type(module), name) is not getattr(kind, name) for kind in ordinary) for name in methods
    )


def has_step_hooks(optimizer: Any) -> bool:
    """Whether any hook is registered to run before or after this optimizer's step."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """Whether the buffer belongs in the module's state dict."""
    return buffer_name not in module._non_persistent_buffers_set


@contextmanager
def eager_random_numbers() -> Iterator[None]:
    """Inside the block, compiled code draws the same dropout masks as uncompiled code."""
    with torch._inductor.config.patch(fallback_random=True):
        yield


@contextmanager
def default_group_timeout(timeout: timedelta) -> Iterator[None]:
    """The timeout of process groups that libraries make inside the block, where they take no argument for it."""
    c10d = dist.distributed_c10d
    before = c10d.default_pg_timeout, c10d.default_pg_nccl_timeout
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
    try:
        yield
    finally:
        c10d.default_pg_timeout, c10d.default_pg_nccl_timeout = before


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether any hook sees the module's output, or its gradient."""
    everywhere = torch.nn.modules.module._global_forward_hooks
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks or everywhere)


def writes_in_place(operator: Any) -> bool:
    """Whether an operator of the dispatcher may change one of its arguments."""
    return operator._schema.is_mutable
