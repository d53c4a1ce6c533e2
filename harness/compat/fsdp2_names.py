"""What `fully_shard` leaves on a module, which torch has no public way to take off again."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.distributed.fsdp import FSDPModule

from harness.compat.torch_names import FSDP_PACKAGE, hook_tables_of, is_hook_from

_MARKS = ("__composable_api_", "_is_fsdp_managed_module", "_fsdp_use_orig_params")


@contextmanager
def unwrapped(modules: Iterable[nn.Module], package: str) -> Iterator[None]:
    """Inside the block the modules have their own classes, and no hooks of FSDP2's or of `package`. Do not run them."""
    with ExitStack() as stack:
        for module in modules:
            attributes = vars(module)
            stack.callback(attributes.update, dict(attributes))
            for name in [name for name in attributes if name.startswith(_MARKS)]:
                del attributes[name]
            for name, table in hook_tables_of(module).items():
                kept = [item for item in table.items() if not is_hook_from(item[1], FSDP_PACKAGE, package)]
                attributes[name] = type(table)(kept)
            if isinstance(module, FSDPModule):
                stack.callback(setattr, module, "__class__", type(module))
                module.__class__ = type(module).__bases__[1]
        yield
