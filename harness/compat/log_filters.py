"""Silences two messages that libraries log when they are imported, and that no user can act on.

transformers imports torchao, and peft imports bitsandbytes, whenever those are installed.
"""

import logging

_NOISE = {
    "torch.utils._pytree": "is an Enum subclass",  # about torchao's use of a deprecated call
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm_4bit_forward",  # about a kernel that is never used here
}


def install() -> None:
    """Filter the messages in this process, and in those that it forks."""
    for name in _NOISE:
        logging.getLogger(name).addFilter(_is_wanted)


def _is_wanted(record: logging.LogRecord) -> bool:
    return _NOISE[record.name] not in record.getMessage()
