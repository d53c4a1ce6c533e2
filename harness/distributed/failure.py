"""Turning a rank's exception into the one report that the user reads."""

import errno
import re
import socket
from pathlib import Path

from harness import pulse
from harness.distributed import limits
from harness.distributed.watchdog import stacks
from harness.errors import Crash, HarnessError

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|std::bad_alloc", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"gloo/.*(Connection|Broken pipe|Read error|Timed out)|Connection (closed|reset) by peer"
    r"|NCCL.*(remote process|aborted)|Failed to recv, got 0 bytes|nccl(Remote|System)Error"
)
MEMORY_ADVICE = (
    "To use less memory, try in this order: a smaller trainer.micro_batch_size, "
    "engine.activation_checkpointing=true, precision=bf16, more ranks, engine.cpu_offload=true."
)


def explain(error: BaseException, who: str, when: str | None = None) -> HarnessError:
    """The error as the launcher should show it. `who` is a phrase such as "rank 1"."""
    if isinstance(error, HarnessError):
        return error
    lines = str(error).strip().splitlines() or [""]
    text = "\n  ".join(line[:400] for line in lines[:3])
    when = when or f"at step {pulse.read().step} ({pulse.read().phase})"
    report = [f"{who} on {socket.gethostname()} failed {when}:"]
    report += [f"  {frame}" for frame in stacks.user_frames(stacks.of_error(error))[-3:]]
    report.append(f"  {type(error).__name__}: {text}")
    return Crash("\n".join(report), _cure_for(error))


def _cure_for(error: BaseException) -> str:
    if shortage := limits.cure_for_shortage(error):
        return shortage
    if "does not have a deterministic implementation" in str(error):
        return "Set trainer.deterministic=false, or replace that operation in the model."
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return f"{MEMORY_ADVICE} `harness plan` estimates each."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk is full. Free some space, then go on with resume=auto."
    return ""


def is_echo(error: BaseException) -> bool:
    """Whether the error says only that another rank went away."""
    return isinstance(error, RuntimeError) and _PEER_GONE.search(str(error)) is not None


def aborted_for_a_peer(log_file: Path) -> bool:
    """Whether NCCL's watchdog has ended a rank because another went away, as the end of the rank's log shows."""
    return _PEER_GONE.search(stacks.end_of_log(log_file)) is not None
