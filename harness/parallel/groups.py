"""Groups of ranks, and the differentiable collective calls between them.

The backward of every call is the call's true transpose. The backward of an all-gather is a reduce-scatter, and the
backward of an all-reduce is an all-reduce. The docstring of `harness.parallel` explains why that gives the right
gradients.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from harness.compat.torch_names import all_to_all_with_gradient
from harness.distributed.mesh import Mesh


class Group:
    """The ranks of the one-dimensional `mesh`. If `mesh` is None, the group is this rank alone.

    A dimension of a tensor is divided as `torch.chunk` divides it, so the last ranks may get less, or nothing.
    """

    def __init__(self, mesh: DeviceMesh | None = None) -> None:
        self._mesh = mesh
        self.size, self.rank = (mesh.size(), mesh.get_local_rank()) if mesh else (1, 0)

    def lengths(self, length: int) -> list[int]:
        """Return the length of each rank's part of a dimension with this `length`."""
        most = -(-length // self.size)
        return [max(0, min(most, length - rank * most)) for rank in range(self.size)]

    def span(self, length: int) -> tuple[int, int]:
        """Return the start and the length of this rank's part of a dimension with this `length`."""
        lengths = self.lengths(length)
        return sum(lengths[: self.rank]), lengths[self.rank]

    def chunk(self, whole: Tensor, dim: int) -> Tensor:
        """Return a view of this rank's part of the tensor `whole` along `dim`."""
        return whole if self.size == 1 else whole.narrow(dim, *self.span(whole.shape[dim]))

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """Collective. Concatenate all ranks' `part` along `dim`. `length` is the result's size along `dim`."""
        if self._mesh is None:
            return part
        return _as_shards(part, self._mesh, dim, length).full_tensor(grad_placements=[Partial()])

    def reduce_scatter(self, term: Tensor, dim: int) -> Tensor:
        """Collective. Sum `term` over the ranks, and return this rank's part of the sum along `dim`."""
        if self._mesh is None:
            return term
        return DTensor.from_local(term, self._mesh, [Partial()]).redistribute(placements=[Shard(dim)]).to_local()

    def all_reduce(self, term: Tensor) -> Tensor:
        """Collective. Return the sum of `term` over the ranks."""
        if self._mesh is None:
            return term
        total = DTensor.from_local(term, self._mesh, [Partial()]).full_tensor()
        # This line does nothing in the forward, and sums the ranks' gradients in the backward.
        return DTensor.from_local(total, self._mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Collective. Exchange `rows` along dimension 0, and return the rows that arrive.

        This rank sends `sent[rank]` rows to each rank, and receives `received[rank]` rows from each rank.
        """
        assert self._mesh is not None
        return all_to_all_with_gradient(rows.contiguous(), received, sent, self._mesh)

    def exchange_counts(self, counts: Tensor, total: int) -> tuple[Tensor, list[int], list[int]]:
        """Collective. Send `counts[rank]` to each rank. On CUDA, the host waits for the GPU to read the result.

        `counts` has one row for each rank. In expert parallelism, `counts[rank][expert]` is the number of tokens that
        this rank has for that expert of that rank. `total` is the sum of `counts`. Only `SimulatedGroup` uses `total`,
        because it runs on fake tensors, whose values cannot be read.

        Returns:
            Three items. The first is a tensor with the row that each rank has sent to this rank. The second lists the
            sum of each row sent, and the third the sum of each row received. These two lists are the `sent` and
            `received` with which `all_to_all` can then exchange the tokens.
        """
        received = self.all_to_all(counts, [1] * self.size, [1] * self.size)
        sent_sums, received_sums = torch.stack([counts, received]).sum(2).tolist()
        return received, sent_sums, received_sums


class Groups:
    """This rank's groups for tensor (`tp`), context (`cp`) and expert (`ep`) parallelism on the job's `mesh`.

    When a sequence's tokens are divided among ranks, the hidden states pass from one block to the next as a DTensor.
    So the model's code and the user's hooks see the shape of the whole sequence between blocks, and cannot mistake one
    rank's tokens for the whole sequence.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.tp, self.cp, self.ep = (Group(mesh.submesh(name)) for name in ("tp", "cp", "ep"))
        self.rank = torch.distributed.get_rank()

    def pack(self, tokens: Tensor, length: int, names: Sequence[str]) -> Tensor:
        """Wrap this rank's `tokens` in a DTensor that stands for the whole sequence.

        `length` is the length of the whole sequence, and `names` are the mesh dimensions among which it is divided.
        """
        mesh = self._mesh.submesh(*names)
        assert mesh is not None
        return _as_shards(tokens, mesh, 1, length)

    def unpack(self, hidden: Tensor) -> tuple[Tensor, int]:
        """Undo `pack`, and return this rank's tokens and the whole length. For a plain `hidden`, the length is 0."""
        return (hidden.to_local(), hidden.shape[1]) if isinstance(hidden, DTensor) else (hidden, 0)


def _as_shards(part: Tensor, mesh: DeviceMesh, dim: int, length: int) -> DTensor:
    """Return the DTensor that has this `length` along `dim`, and of which this rank has `part`."""
    shape, dim = list(part.shape), dim % part.dim()
    shape[dim] = length
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    placements = [Shard(dim)] * mesh.ndim
    return DTensor.from_local(part.contiguous(), mesh, placements, shape=torch.Size(shape), stride=tuple(strides))
