"""A rank's part of a tensor, whether it is rows, columns or a flat range."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.checkpoint.format import checksums
from harness.checkpoint.format.source import TensorSource
from harness.engines.boxes import Box, Region
from harness.engines.layout import ParamInfo
from harness.engines.shards import Shard

shapes = st.lists(st.integers(0, 5), max_size=4).map(torch.Size)


@st.composite
def partitions(draw, shape, ranks):
    """A region for each rank: ranges of the flattened tensor, or chunks along any dimension."""
    if shape and draw(st.booleans()):
        dim = draw(st.integers(0, len(shape) - 1))
        return [Region.of_box(shape, Box.whole(shape).chunk(dim, ranks, rank)) for rank in range(ranks)]
    cuts = [0, *sorted(draw(st.integers(0, shape.numel())) for _ in range(ranks - 1)), shape.numel()]
    return [Region.of_range(shape, start, stop) for start, stop in itertools.pairwise(cuts)]


class InMemory(TensorSource):
    def __init__(self, whole):
        self.whole = whole

    def tensor(self, name):
        return self.whole

    def read(self, name, start, out):
        out.copy_(self.whole.view(-1)[start : start + len(out)])


@given(shapes.filter(len), st.integers(1, 4), st.data())
def test_a_chunk_matches_torch_chunk(shape, count, data):
    whole, dim = torch.arange(shape.numel()).view(shape), data.draw(st.integers(0, len(shape) - 1))
    chunks = whole.chunk(count, dim)
    for index in range(count):
        box = Box.whole(shape).chunk(dim, count, index)
        assert whole[box.slices].flatten().tolist() == (chunks[index].flatten().tolist() if index < len(chunks) else [])
        assert not box.numel or Box.from_extent(shape, *box.extent(shape)) == box


@given(shapes, st.integers(1, 4), st.integers(1, 3), st.data())
def test_the_parts_that_replicas_own_make_up_the_tensor_and_its_checksum(shape, ranks, replicas, data):
    whole, param = torch.arange(shape.numel()).view(shape) + 1.0, ParamInfo(0, shape, True)
    total, checksum = torch.zeros(shape), 0
    for region, index in itertools.product(data.draw(partitions(shape, ranks)), range(replicas)):
        shard, own = Shard(param, region, region.take(whole), index, replicas), torch.zeros(shape)
        shard.owned_region.put(own, shard.values[shard.owned_slice])
        total, checksum = total + own, checksum + checksums.of_shard(shard)
    bits = whole.view(-1).view(torch.int32).tolist()
    assert torch.equal(total, whole)
    assert checksum % 2**64 == checksums.of_tensor(whole) == sum(word * (2 * at + 1) for at, word in enumerate(bits))


@given(shapes, st.integers(1, 4), st.integers(1, 4), st.data())
def test_a_region_is_filled_from_any_other_partition_or_from_a_file(shape, ranks, other_ranks, data):
    whole, others = torch.arange(shape.numel()).view(shape) + 1.0, data.draw(partitions(shape, other_ranks))
    for region in data.draw(partitions(shape, ranks)):
        filled, read = torch.zeros(2, region.numel)
        for other in others:
            region.fill(filled, other, other.take(whole))
        InMemory(whole).read_region("", region, read)
        assert (
            filled.tolist() == read.tolist() == [value for box in region.boxes for value in whole[box.slices].flatten()]
        )
