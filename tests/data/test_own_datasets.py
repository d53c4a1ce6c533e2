"""Datasets as researchers write them give what they give under a plain DataLoader, on any ranks and workers."""

from pathlib import Path

import pytest
from torch.utils.data import Dataset, TensorDataset

from harness import HarnessError, Trainer
from tests.running import on_ranks
from tests.training.test_changed_resumes import fit, net, points

POINTS = points(512)


class ReadsOn(Dataset):
    """Each sample is the next byte of a file that is opened at the first use, so a shared offset skips bytes."""

    file = None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.file = self.file or open("bytes", "rb", buffering=0)  # noqa: SIM115
        return self.file.read(1)[0]


def test_workers_and_ranks_do_not_share_the_offset_of_an_open_file():
    def through_workers():
        (data := ReadsOn())[0]
        batches = Trainer(net, trainer={"batch_size": 1}, loader={"workers": 2}).batches(data)
        return [int(next(batches).parts[0].data) for _ in range(4)]

    Path("bytes").write_bytes(bytes(range(100)))
    (read,) = on_ranks(1, through_workers)
    assert read[0] == read[1] and read[2] == read[3] == read[0] + 1
    with open("bytes", "rb", buffering=0) as file:
        file.seek(5)
        assert on_ranks(2, lambda: file.read(1)[0]) == [5, 5]


class LacksAFile(TensorDataset):
    def __getitem__(self, index):
        return next(iter([super().__getitem__(index)] if index != 37 else []))


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_stop_iteration_in_a_sample_is_not_the_end_of_the_data(split):
    data = {"train": points(), "val": points()} | {split: LacksAFile(*points().tensors)}
    with pytest.raises(HarnessError, match="StopIteration"):
        on_ranks(1, lambda: fit("run", **data, loader={"workers": 0}, trainer={"check_first_step": False}))
