"""`loader.sampler` and mixup: the right frequencies, and the same batches on any ranks and after a resume."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import Refusal, Trainer
from harness.config.schema import LoaderConfig
from harness.data.loading.batches import Split
from harness.data.loading.samplers import Samplers
from harness.data.mixup import Mixup
from tests import toys
from tests.running import on_ranks

KEYS = st.integers(0, 2**63)


class Labelled(list):
    classes = ["a", "b", "c"]


def draws(labels, key, **config):
    dataset = Labelled((0.0, label) for label in labels)
    split = Split("train", dataset, torch.utils.data.default_collate, len(dataset))
    return Samplers(LoaderConfig(**config))(split)(key).tolist()


@given(st.lists(st.integers(0, 2), min_size=1, max_size=80), KEYS)
def test_a_balanced_epoch_has_each_class_equally_often(labels, key):
    drawn = draws(labels, key, sampler="balanced")
    counts = Counter(labels[index] for index in drawn)
    assert len(drawn) == len(labels)
    assert all(abs(counts[label] - len(labels) / len(set(labels))) <= 1 for label in set(labels))


@given(st.lists(st.sampled_from([0, 0.001, 0.5, 1, 7]), min_size=1, max_size=60).filter(any), KEYS)
def test_a_sample_is_drawn_as_often_as_its_weight_says(weights, key):
    counts = Counter(draws([0] * len(weights), key, sampler=weights))
    for index, weight in enumerate(weights):
        assert abs(counts[index] - len(weights) * weight / sum(weights)) <= 1 and (weight or not counts[index])


def test_over_many_epochs_the_draws_are_unbiased_and_their_order_is_mixed():
    labels = [0] * 8 + [1] * 2
    epochs = [draws(labels, key, sampler={"b": 3}) for key in range(1000)]
    expected = np.array([1] * 8 + [3] * 2) / 14
    assert np.bincount(np.ravel(epochs)) / 10_000 == pytest.approx(expected, abs=0.006)
    assert np.bincount(np.array(epochs)[:, 0]) / 1000 == pytest.approx(expected, abs=0.04)


@given(st.integers(1, 60), st.integers(1, 5), KEYS)
def test_repeated_augmentation_draws_a_part_of_the_data_several_times(length, repeats, key):
    drawn = draws([0] * length, key, sampler="repeated", repeats=repeats)
    assert len(drawn) == length and set(Counter(drawn[: length - length % repeats]).values()) <= {repeats}


@pytest.mark.parametrize("sampler", ["balance", "weights", [1, 2], [0, 0, 0], [1, -1, 1], ["x", 1, 1], {"d": 2}, 3])
def test_a_sampler_that_does_not_fit_is_refused(sampler):
    with pytest.raises(Refusal, match=r"loader\.sampler"):
        draws([0, 1, 2], 0, sampler=sampler)


def batches(sampler, mixes, workers, stop_at):
    dataset = Mixup(toys.Images(noise=1.0), 1.0, 1.0) if mixes else toys.Images(noise=1.0)
    settings = {"trainer": {"batch_size": 7, "micro_batch_size": 2}, "loader": {"workers": workers, "sampler": sampler}}
    seen = []
    for steps in (stop_at, 8 - stop_at):
        job = Trainer(toys.Cnn, "classification", **settings)
        if seen:
            job.load("saved")
        for batch in itertools.islice(job.batches(dataset), steps):
            seen.append([part.data[0] for part in batch.parts if part.indices])
            job.step(batch)
        job.save("saved" if len(seen) < 8 else "ended")
    return seen


@pytest.mark.usually("repeated-True")
@pytest.mark.parametrize(
    ("sampler", "mixes"), [("repeated", True), ("repeated", False), ("balanced", False), (None, True)]
)
def test_batches_are_the_same_on_any_ranks_and_after_a_resume(sampler, mixes, tmp_path, monkeypatch):
    (one,) = on_ranks(1, batches, sampler, mixes, 0, 1)
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    three = on_ranks(3, batches, sampler, mixes, 1, 4)
    for step in range(8):
        images = torch.cat(one[step])
        assert torch.equal(images, torch.cat([part for rank in three for part in rank[step]]))
        assert len(images.unique(dim=0)) == 7  # The copies of a sample are augmented differently.
