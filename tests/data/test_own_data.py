import datasets
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests import toys
from tests.running import TOY, assert_close, refused, stored, summary, train


def hugging_face(length=23, seed=0, streaming=False):
    tokens = toys.Tokens(length, seed)
    dataset = datasets.Dataset.from_dict({"input_ids": tokens.inputs.tolist(), "labels": tokens.labels.tolist()})
    return dataset.to_iterable_dataset() if streaming else dataset


def ragged(length=23, seed=0):
    return [
        (tokens[: max(1, int((labels >= 0).sum()))], labels[: max(1, int((labels >= 0).sum()))])
        for tokens, labels in toys.Tokens(length, seed)
    ]


def pad(samples):
    inputs, labels = zip(*samples, strict=True)
    return pad_sequence(inputs, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=-100)


def both(target):
    return [f"data.{split}._target_={__name__}.{target}" for split in ("train", "val")]


@pytest.mark.usually("stream")
@pytest.mark.parametrize(
    "data",
    [
        both("hugging_face"),
        [*both("hugging_face"), "+data.train.streaming=true", "+data.val.streaming=true"],
        [*both("ragged"), f"+data.collate={__name__}.pad"],
    ],
    ids=["dicts", "stream", "collate"],
)
def test_any_form_of_the_same_data_gives_the_same_run(data):
    train("pairs", "trainer.shuffle=false")
    train("other", "trainer.shuffle=false", *data)
    assert_close(stored("other")["model"], stored("pairs")["model"])
    assert summary("other")["metrics"] == pytest.approx(summary("pairs")["metrics"], rel=1e-5)


def unshifted(length=23, seed=0):
    return [(tokens, tokens) for tokens, _ in toys.Tokens(length, seed)]


def nothing(length=0, seed=0):
    return []


def once(length=0, seed=0):
    return iter([(torch.zeros(1), 0)])


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("unshifted", "wants them shifted"),
        ("nothing", "is empty"),
        ("ragged", "data.collate"),
        ("once", "not a dataset"),
    ],
)
def test_data_that_would_train_the_wrong_thing_is_refused(target, cause):
    assert cause in refused("train", *TOY, *both(target))
