"""Turns a rank's exception into the report that the user reads, and recognises errors that another rank caused."""

import errno
import re
import socket
from pathlib import Path

from harness import liveness
from harness.distributed import limits
from harness.distributed.watchdog import stacks
from harness.errors import Crash, HarnessError, Refusal

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|std::bad_alloc", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"gloo/.*(Connection|Broken pipe|Read error|Timed out)|Connection (closed|reset) by peer"
    r"|NCCL.*(remote process|aborted)|Failed to recv, got 0 bytes|nccl(Remote|System)Error"
)
# Maps a pattern of torch's error message to the advice for the user. These errors come from code that the harness
# cannot run, so restarting the job would not help.
_UNSUPPORTED = {
    r"(?i)(dtype|type).*\b(double|float64|DoubleTensor)\b": (
        "Parameters are kept in fp32, even in a .double() module, so float64 inputs do not fit them. Cast the inputs "
        "with .float(). To compute in float64, cast the weight inside forward: weight.double()."
    ),
    "Creating a Parameter from an instance": (
        "A Parameter that is made in forward is never trained. Use the existing Parameter, or its .detach()."
    ),
}
_MEMORY_CURES = {
    "micro_batch": "a smaller trainer.micro_batch_size",
    "checkpointing": "engine.activation_checkpointing=true",
    "half": "precision=bf16",
    "ranks": "more ranks",
    "offload": "engine.cpu_offload=true",
}


def memory_advice(**is_used: bool) -> str:
    """Return a sentence that lists the ways to use less memory, apart from the ways that are already in use.

    The keywords in `is_used` are keys of `_MEMORY_CURES`. For example, `half=True` leaves out "precision=bf16".
    """
    cures = [cure for name, cure in _MEMORY_CURES.items() if not is_used.get(name)]
    return f"To use less memory, try in this order: {', '.join(cures)}."


def explain(error: BaseException, who: str, when: str | None = None) -> HarnessError:
    """Return `error` in the form that the launcher shows: with the user's lines of code, and a cure if one is known.

    Args:
        error: The exception. A HarnessError is returned unchanged.
        who: What failed, such as "rank 1".
        when: A phrase such as "while loading data". It defaults to the rank's step and phase.

    Returns:
        A Refusal if the error shows code that the harness cannot run, and otherwise a Crash.
    """
    if isinstance(error, HarnessError):
        return error
    lines = str(error).strip().splitlines() or [""]
    text = "\n  ".join(line[:400] for line in lines[:3])
    when = when or f"at step {liveness.read().step} ({liveness.read().phase})"
    report = [f"{who} on {socket.gethostname()} failed {when}:"]
    report += [f"  {frame}" for frame in stacks.user_frames(stacks.of_error(error))[-3:]]
    report.append(f"  {type(error).__name__}: {text}")
    for pattern, cure in _UNSUPPORTED.items():
        if isinstance(error, RuntimeError) and re.search(pattern, lines[0]):
            return Refusal("\n".join(report), cure)
    return Crash("\n".join(report), _cure_for(error))


def _cure_for(error: BaseException) -> str:
    if shortage := limits.cure_for_shortage(error):
        return shortage
    if "does not have a deterministic implementation" in str(error):
        return "Set trainer.deterministic=false, or replace that operation in the model."
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return f"{memory_advice()} `harness plan` estimates the memory with each of these."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk is full. Free some space, then go on with resume=auto."
    return ""


def is_secondary(error: BaseException) -> bool:
    """Return whether `error` says only that another rank went away.

    Such an error, for example "Connection closed by peer", is a consequence of the job's failure and not its cause.
    """
    return isinstance(error, RuntimeError) and _PEER_GONE.search(str(error)) is not None


def log_shows_lost_peer(log_file: Path) -> bool:
    """Return whether a rank's `log_file` ends with NCCL aborting that rank because another rank went away."""
    return _PEER_GONE.search(stacks.end_of_log(log_file)) is not None
