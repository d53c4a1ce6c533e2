"""Temporarily removes what `fully_shard` leaves on a module. torch has no public function for that."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.distributed.fsdp import FSDPModule

from harness.compat.torch_names import FSDP_PACKAGE, hook_tables_of, is_defined_in

_GUARDS = "harness.engines.native."
# The prefixes of the attributes that `fully_shard` sets on a module.
_FSDP_ATTRIBUTES = ("__composable_api_", "_is_fsdp_managed_module", "_fsdp_use_orig_params")


@contextmanager
def unwrapped(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Give `modules` their original classes inside the block, and remove the hooks of FSDP2.

    The hooks with which `harness.engines.native` checks each pass are removed too. The parameters stay sharded, so
    inside the block the modules may be copied or inspected, but not run.
    """
    with ExitStack() as stack:
        for module in modules:
            attributes = vars(module)
            stack.callback(attributes.update, dict(attributes))
            for name in [name for name in attributes if name.startswith(_FSDP_ATTRIBUTES)]:
                del attributes[name]
            for name, table in hook_tables_of(module).items():
                kept = {key: hook for key, hook in table.items() if not is_defined_in(hook, FSDP_PACKAGE, _GUARDS)}
                attributes[name] = type(table)(kept)
            if isinstance(module, FSDPModule):
                stack.callback(setattr, module, "__class__", type(module))
                module.__class__ = type(module).__bases__[1]
        yield
