"""Sharded training with one answer on every engine. docs/api.md describes the names exported here."""

from importlib import import_module
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

# In a checkout, models/ and conf/ lie beside this package; a wheel puts them inside it.
if not Path(__file__).with_name("conf").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

# Resolved on first use, so that the command line can refuse a bad config without importing torch.
_EXPORTS = {
    "launch": "harness.api",
    "Trainer": "harness.api",
    "heartbeat": "harness.distributed.pulse",
    "HarnessError": "harness.errors",
    "Refusal": "harness.errors",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)
