"""The private names of torch's compiler that tell when and why it has compiled a function again."""

from types import CodeType

import torch._dynamo


def guard_failure_counts() -> dict[CodeType, int]:
    """Return, for each compiled function, how often a call has failed the guards of a compiled variant."""
    return {code: len(failures) for code, failures in torch._dynamo.utils.guard_failures.items()}


def last_guard_failure(code: CodeType) -> str:
    """Return torch's description of the latest guard failure of the function with this `code`."""
    return str(torch._dynamo.utils.guard_failures[code][-1])


def is_at_recompile_limit(code: CodeType) -> bool:
    """Return whether torch will compile no more variants of `code`."""
    return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(code)) >= torch._dynamo.config.recompile_limit
