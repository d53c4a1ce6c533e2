"""The job's DeviceMesh, from which the engines take their process groups. `World.mesh` makes it once.

The mesh has three dimensions, listed here from the outermost. Weights are replicated across `dp_replicate`, and sharded
across `dp_shard`. The ranks along `tp` split layers for tensor parallelism. The dimensions that communicate more are
further inside, because ranks with nearby numbers are likely to share a machine.

Context parallelism (`cp`) and expert parallelism (`ep`) add no ranks to the job. Each has a further mesh that groups
the same ranks in another way. A `cp` group consists of consecutive ranks along `dp_shard`. An `ep` group consists of
consecutive ranks among those that hold one copy of the model.
"""

from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from harness.compat.torch_names import default_group_timeout
from harness.distributed.store import FOREVER


class ParallelDims(NamedTuple):
    """The number of ranks along each dimension of the mesh. The first three multiply to the job's size."""

    dp_replicate: int
    dp_shard: int
    tp: int = 1
    cp: int = 1
    ep: int = 1

    @property
    def expert_shard(self) -> int:
        """The number of ranks that shard one set of experts."""
        return self.dp_shard * self.tp // self.ep


class Mesh:
    """Collective. The DeviceMeshes with the sizes `dims`, on devices of `device_type`.

    Dimensions of size 1 are left out, since each dimension costs a communicator. The exception is the dimension along
    which `fully_shard` shards, because `fully_shard` needs that dimension even if its size is 1.

    Attributes:
        device_mesh: The mesh of `dp_replicate`, `dp_shard` and `tp`.
    """

    def __init__(self, dims: ParallelDims, device_type: str) -> None:
        self.dims, self._device_type = dims, device_type
        is_ddp = dims.dp_replicate > 1 and dims.dp_shard * dims.tp == 1
        self.device_mesh = self._make(
            "" if is_ddp else "dp_shard", dp_replicate=dims.dp_replicate, dp_shard=dims.dp_shard, tp=dims.tp
        )
        self._tokens = self._experts = self.device_mesh
        if dims.cp > 1:
            self._tokens = self._make("", dp=dims.dp_replicate * dims.dp_shard // dims.cp, cp=dims.cp, tp=dims.tp)
        if dims.ep > 1:
            sizes = {"dp_replicate": dims.dp_replicate, "expert_shard": dims.expert_shard, "ep": dims.ep}
            self._experts = self._make("expert_shard", **sizes)
        self._submeshes: dict[tuple[str, ...], DeviceMesh | None] = {}

    def submesh(self, *names: str) -> DeviceMesh | None:
        """Return the submesh with the dimensions `names`.

        A dimension that was left out for having size 1 is skipped. If all of `names` were left out, the result is None.
        """
        if names not in self._submeshes:
            mesh = self._experts if {"ep", "expert_shard"} & set(names) else self.device_mesh
            mesh = self._tokens if {"cp", "tp"} & set(names) else mesh
            present = tuple(name for name in names if name in (mesh.mesh_dim_names or ()))
            self._submeshes[names] = mesh[present] if present else None
        return self._submeshes[names]

    def group(self, name: str) -> dist.ProcessGroup:
        """Return this rank's process group along the dimension `name`."""
        mesh = self.submesh(name)
        assert mesh is not None
        return mesh.get_group()

    def coordinate(self, name: str) -> int:
        """Return this rank's position along the dimension `name`, which is 0 if the dimension was left out."""
        mesh = self.submesh(name)
        return 0 if mesh is None else mesh.get_local_rank()

    def _make(self, required: str, **sizes: int) -> DeviceMesh:
        kept = {name: size for name, size in sizes.items() if size > 1 or name == required}
        with default_group_timeout(FOREVER):
            return init_device_mesh(self._device_type, tuple(kept.values()), mesh_dim_names=tuple(kept))
