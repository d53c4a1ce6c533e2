"""The private names of OmegaConf that the harness needs."""

from typing import Any


def root_of(node: Any) -> Any:
    """Return the whole config that `node` belongs to. Hydra's errors carry only the node."""
    return node._get_root()
