import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import Trainer
from harness.config.schema import BatchSizes
from harness.data.loading.order import Position, SampleOrder, rank_micro_batches, shuffled, stratified_holdout
from tests import toys
from tests.running import on_ranks


@given(st.integers(1, 3000), st.integers(0, 2**63))
def test_a_shuffle_is_a_permutation(length, key):
    assert sorted(shuffled(np.arange(length), length, key)) == list(range(length))


def test_a_shuffle_is_even_and_never_changes():
    """Checkpoints store only a position, so the order is part of their format."""
    firsts = Counter(int(shuffled(np.arange(1), 10, key)[0]) for key in range(2000))
    assert all(150 < count < 250 for count in firsts.values())
    assert next(SampleOrder(1000, BatchSizes(4), 0, True, True).batches(Position(1, 8)))[1] == [166, 189, 937, 653]


@given(st.integers(1, 40), st.integers(1, 12), st.booleans(), st.integers(0, 9))
def test_an_epoch_has_each_sample_once_and_any_position_continues_it(length, batch_size, drop_last, cut):
    batch_size = min(batch_size, length)
    order = SampleOrder(length, BatchSizes(batch_size), 0, True, drop_last)
    batches = list(itertools.islice(order.batches(Position()), 50))
    epoch = [index for number, indices, _ in batches if number == 0 for index in indices]
    assert len(set(epoch)) == len(epoch) == length - (length % batch_size if drop_last else 0)
    assert list(itertools.islice(order.batches(batches[cut][2]), 5)) == batches[cut + 1 : cut + 6]


@given(st.integers(1, 50), st.integers(1, 7), st.none() | st.integers(1, 9))
def test_ranks_share_a_batch_in_equally_many_micro_batches(size, ranks, micro):
    by_rank = [rank_micro_batches(range(size), rank, ranks, micro) for rank in range(ranks)]
    assert [item for parts in by_rank for part in parts for item in part] == list(range(size))
    assert len({len(parts) for parts in by_rank}) == 1
    assert all(len(part) <= (micro or size) for parts in by_rank for part in parts)


@given(st.lists(st.sampled_from("abc"), max_size=80), st.floats(0.01, 0.9))
def test_a_split_is_stratified(labels, fraction):
    held = Counter(label for label, mark in zip(labels, stratified_holdout(labels, fraction, 0), strict=True) if mark)
    assert all(
        abs(held[label] - count * fraction) <= 1 and held[label] < count for label, count in Counter(labels).items()
    )


def test_augmented_batches_are_the_same_on_any_ranks_and_workers():
    def batches(workers):
        job = Trainer(toys.Cnn, trainer={"batch_size": 7, "micro_batch_size": 2}, loader={"workers": workers})
        steps = itertools.islice(job.batches(toys.Images(noise=1.0)), 5)
        return [[part.data[0] for part in batch.parts if part.indices] for batch in steps]

    one, three = on_ranks(1, batches, 0)[0], on_ranks(3, batches, 2)
    for step in range(5):
        assert torch.equal(torch.cat(one[step]), torch.cat([part for rank in three for part in rank[step]]))
    assert len({float(image.sum()) for step in one for part in step for image in part}) == 35


@pytest.mark.parametrize(
    ("stream", "sizes"), [(toys.Stream(11), [5, 5, 5]), (toys.Stream(counts=[7, 2, 0]), [4, 2, 2, 1, 4])]
)
def test_streams_end_their_epochs_together(stream, sizes):
    def run():
        job = Trainer(toys.Lm, "causal_lm", trainer={"batch_size": 5})
        return [job.step(batch).samples for batch in itertools.islice(job.batches(stream), len(sizes))]

    assert on_ranks(3, run) == [sizes] * 3
