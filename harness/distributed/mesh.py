"""The job's DeviceMesh. It is made here, once, and the engines take their process groups from it.

The dimensions are, from the outermost: `dp_replicate`, across which weights are copied; `dp_shard`, across which they
are sharded; and `tp`, whose ranks work on the same samples. So the ranks that talk most are neighbours.
"""

from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from harness.compat.torch_names import default_group_timeout
from harness.distributed.store import FOREVER


class ParallelDims(NamedTuple):
    """The number of ranks along each dimension of the mesh."""

    dp_replicate: int
    dp_shard: int
    tp: int = 1


class Mesh:
    """Collective. A DeviceMesh of the dimensions that have more than one rank, since each costs a communicator.

    `dp_shard` is also there if nothing is replicated, as `fully_shard` needs a mesh even on one rank.
    """

    def __init__(self, dims: ParallelDims, device_type: str) -> None:
        self.dims = dims
        sizes = {name: size for name, size in dims._asdict().items() if size > 1}
        if dims.dp_replicate == 1:
            sizes = {"dp_shard": dims.dp_shard} | sizes
        self._names = tuple(sizes)
        with default_group_timeout(FOREVER):
            self.device_mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=self._names)

    @property
    def dp_mesh(self) -> DeviceMesh:
        """The data-parallel dimensions, as `fully_shard` takes them."""
        return self.device_mesh[tuple(name for name in self._names if name != "tp")]

    def group(self, name: str) -> dist.ProcessGroup:
        """The process group of this rank and the others along the named dimension."""
        return self.device_mesh.get_group(name)

    def coordinate(self, name: str) -> int:
        """This rank's position along the named dimension."""
        return self.device_mesh.get_local_rank(name) if name in self._names else 0
