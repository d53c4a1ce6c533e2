"""Sharded training with one answer on every engine. docs/api.md describes the names exported here."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that the command line can refuse a bad config without importing torch.
_EXPORTS = {
    "launch": "harness.api",
    "Trainer": "harness.api",
    "heartbeat": "harness.pulse",
    "HarnessError": "harness.errors",
    "Refusal": "harness.errors",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def _adopt_from_checkout(name: str) -> None:
    """In a checkout, models/ and conf/ lie beside this package; a wheel has them inside it. Give both one name."""
    spec = PathFinder.find_spec(f"{__name__}.{name}", [str(Path(__file__).parent.parent)])
    if spec and spec.loader:
        globals()[name] = sys.modules[spec.name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if not Path(__file__).with_name("conf").is_dir():
    _adopt_from_checkout("conf")
    _adopt_from_checkout("models")
