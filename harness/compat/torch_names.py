"""The private names of torch that the harness needs and that have no public equivalent, under public aliases."""

from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # every optimizer imports this; importing it here lets forked ranks inherit it
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.distributed import _functional_collectives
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

# torch renamed these two collectives after 2.11.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# A differentiable all-to-all that the compiler can trace. It takes the tensor, the numbers of rows to receive from each
# rank, the numbers of rows to send to each rank, and a DeviceMesh.
all_to_all_with_gradient = _functional_collectives.all_to_all_single_autograd

NormBase = nn.modules.batchnorm._NormBase  # the base of the BatchNorm and InstanceNorm classes
BatchNorm = nn.modules.batchnorm._BatchNorm
StorageInfo = _StorageInfo  # pickled into every DCP folder, and so part of its file format

# For tensor subclasses that have no storage.
disable_dispatch_modes = _disable_current_modes
make_wrapper_subclass = Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
SHALLOW_COPY_CHECK = torch.ops.aten._has_compatible_shallow_copy_type.default  # run by an assignment to `.data`

GROUPED_MM = torch.ops.aten._grouped_mm.default  # the matrix product of a mixture of experts
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

FSDP_PACKAGE = "torch.distributed.fsdp."
_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_FORWARD_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
)
_STATE_DICT_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def schema_of(operator: Any) -> Any:
    """Return the schema of a dispatcher `operator`: its arguments and results, and which of them it writes to."""
    return operator._schema


def storage_id(storage: torch.UntypedStorage) -> int:
    """Return a number that identifies `storage`, even on the meta device, where all data pointers are 0."""
    return storage._cdata


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of the parameters that `module` itself holds, including those that are None.

    Writing to the dict runs none of the checks and hooks of `setattr`.
    """
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of the buffers that `module` itself holds, including those that are None."""
    return module._buffers


def module_slots(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of the children of `module`, including those that are None."""
    return module._modules


def hook_tables_of(module: nn.Module) -> dict[str, dict[int, Any]]:
    """Return the live dicts of the hooks of `module`, by attribute name. A scripted module may have none."""
    return {name: vars(module)[name] for name in (*_CALL_HOOKS, *_STATE_DICT_HOOKS) if name in vars(module)}


def forward_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Return the live dicts that hold the forward hooks of `module` and their options."""
    return [vars(module)[name] for name in _FORWARD_HOOKS if name in vars(module)]


def module_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that run when `module` is called or differentiated, including global forward hooks."""
    tables = [getattr(module, name) for name in _CALL_HOOKS]
    tables += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    return [hook for table in tables for hook in table.values()]


def is_defined_in(definition: Any, *packages: str) -> bool:
    """Return whether the class or function `definition` comes from one of `packages`, whose names end with a dot."""
    return f"{getattr(definition, '__module__', '')}.".startswith(packages)


def has_own_state_dict(module: nn.Module) -> bool:
    """Return whether `module` has hooks or methods for saving or loading, apart from torch's own."""
    hooks = (hook for name in _STATE_DICT_HOOKS for hook in getattr(module, name).values())
    if not all(is_defined_in(hook, FSDP_PACKAGE) for hook in hooks):
        return True
    for name in ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", "get_extra_state"):
        torch_methods = [getattr(kind, name) for kind in (nn.Module, NormBase, nn.InstanceNorm1d)]
        if getattr(type(module), name) not in torch_methods:
            return True
    return False


def has_step_hooks(optimizer: Any) -> bool:
    """Return whether `optimizer` has a hook that runs before or after its step. Global hooks do not count."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """Return whether the buffer `buffer_name` belongs in the state dict of `module`."""
    return buffer_name not in module._non_persistent_buffers_set


def eager_random_numbers() -> Any:
    """Return a context in which compiled code draws the same dropout masks as uncompiled code."""
    return torch._inductor.config.patch(fallback_random=True)


def default_group_timeout(timeout: timedelta) -> Any:
    """Return a context that gives new process groups this `timeout`, for libraries with no timeout argument."""
    return mock.patch.multiple(dist.distributed_c10d, default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)


def has_output_hooks(module: nn.Module) -> bool:
    """Return whether any hook sees the output of `module`, or that output's gradient."""
    global_hooks = nn.modules.module._global_forward_hooks
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks or global_hooks)
