"""A stream with a state_dict resumes through it."""

import dataclasses
from pathlib import Path

import datasets
import pytest
import torch

import harness
from harness.config.sections import DataSettings
from harness.data.loading.source import DataSource
from harness.distributed.world import current_world
from tests.running import on_ranks


class Counting(torch.utils.data.IterableDataset):
    """A stream whose state is its position and its epoch count. With `by_rank`, its length differs by rank."""

    def __init__(self, by_rank=False):
        rank = torch.distributed.get_rank()
        self.numbers, self.place, self.passes, self.reads = (
            range(50 * rank, 50 * rank + 11 - 8 * rank) if by_rank else range(14),
            0,
            0,
            0,
        )

    def __iter__(self):
        while self.place < len(self.numbers):
            self.place, self.reads = self.place + 1, self.reads + 1
            yield {"x": self.numbers[self.place - 1] + 100 * self.passes}
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


def stream_of(kind):
    if kind in ("own", "by rank"):
        return Counting(kind == "by rank")
    stream = datasets.Dataset.from_dict({"x": list(range(14))}).to_iterable_dataset(num_shards=2)
    return stream.shuffle(seed=0, buffer_size=5) if kind == "shuffled" else stream


def run(kind, folder, steps):
    """Each step's samples of all ranks, and how many the stream gave before the first of them."""
    trainer, stream = (
        harness.Trainer(
            lambda: torch.nn.Linear(1, 1), engine="ddp", trainer={"batch_size": 4, "check_first_step": False}
        ),
        stream_of(kind),
    )
    trainer.load(folder, missing_ok=True)
    taken, reads = [], None
    for batch in trainer.batches(stream):
        reads = getattr(stream, "reads", 0) if reads is None else reads
        own = [value for part in batch.parts if part.indices for value in part.data["x"].tolist()]
        taken.append([value for rank in current_world().gather(own) for value in rank])
        trainer.step(batch, loss=lambda model, inputs: model(inputs["x"].float()[:, None]).mean())
        if trainer.steps == steps:
            trainer.save(folder)
            return taken, reads


def in_stages(kind, folder, stages):
    return [run(kind, folder, steps) for steps in stages]


@pytest.mark.parametrize("kind", ["own", "by rank", "hugging face", "shuffled"])
def test_the_samples_are_those_of_an_uninterrupted_run(kind, capfd):
    def on_two():
        return run(kind, "straight", 9)[0], in_stages(kind, "run", [2, 3, 5])

    straight, stages = on_ranks(2, on_two)[0]
    stages += on_ranks(2 if kind == "by rank" else 3, in_stages, kind, "run", [6, 9])[0]
    assert [batch for taken, _ in stages for batch in taken] == straight
    if kind == "own":
        assert straight[0] == [0, 1, 2, 3] and straight[3] == [100, 101, 102, 103]
        assert stages[-1][1] <= 8 + 2 + 8  # the peek at its start, the rest of the last epoch, and two batches
    assert ("is read again instead" in capfd.readouterr().out) == (kind == "shuffled")
    assert Path("run/step-00000009").exists()


@dataclasses.dataclass
class Point:
    x: int


class OneGenerator(torch.utils.data.IterableDataset):
    """Each rank has its own points."""

    def __init__(self):
        self.points = map(Point, range(torch.distributed.get_rank(), 40, 2))

    def __iter__(self):
        return self.points


def looked_at_first():
    trainer = harness.Trainer(
        lambda: torch.nn.Linear(1, 1), engine="ddp", trainer={"batch_size": 4, "max_val_samples": 4}
    )
    val = DataSource("val", Counting(), None, DataSettings.of(trainer.config), current_world())
    validated = [[part.data["x"].tolist() for part in val.for_validation(2)] for _ in range(2)]
    return next(trainer.batches(OneGenerator(), list)).parts[0].data, validated


def test_peeking_at_a_stream_costs_it_no_sample():
    assert on_ranks(2, looked_at_first) == [
        ([Point(0), Point(2)], [[[0, 1]]] * 2),
        ([Point(1), Point(3)], [[[2, 3]]] * 2),
    ]
