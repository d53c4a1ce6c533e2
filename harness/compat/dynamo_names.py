"""The private names of torch's compiler that tell when and why it has compiled a function again."""

from types import CodeType

import torch._dynamo


def guard_failures() -> dict[CodeType, tuple[int, str]]:
    """For each function: how often a compiled variant of it did not fit a call, and the last reason."""
    return {code: (len(it), str(it[-1])) for code, it in torch._dynamo.utils.guard_failures.items() if it}


def has_all_its_variants(code: CodeType) -> bool:
    """Whether torch will compile no more of them."""
    return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(code)) >= torch._dynamo.config.recompile_limit
