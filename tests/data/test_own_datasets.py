"""Datasets as researchers write them give what they give under a plain DataLoader, on any ranks and workers."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from harness import HarnessError, Refusal, Trainer
from harness.data.loading.streams import digest_of
from harness.data.loading.transport import BatchFiles, SerializedBatch
from harness.errors import Stopped
from tests.running import on_ranks, steps_saved
from tests.training.test_changed_resumes import SGD, fit, logged, net, points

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


class Curriculum(Dataset):
    """Draws each epoch's samples, and 32 more in each epoch."""

    chosen = range(32)

    def set_epoch(self, epoch):
        self.chosen = np.random.permutation(len(POINTS))[: 32 * (epoch + 1)]

    def __len__(self):
        return len(self.chosen)

    def __getitem__(self, index):
        return POINTS[self.chosen[index]]


class StopsAt:
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, stats):
        if trainer.steps == self.step:
            trainer.request_stop()


def test_a_dataset_that_draws_and_grows_in_set_epoch_trains_alike_on_any_ranks_and_across_a_resume():
    def run(folder, stop=None):
        settings = {"batch_size": 8, "max_epochs": 3}
        return fit(folder, Curriculum(), trainer=settings, scheduler="linear", callbacks=StopsAt(stop))["step"]

    assert on_ranks(1, run, "straight") == [4 + 8 + 12]
    assert on_ranks(2, run, "resumed", 18) + on_ranks(1, run, "resumed") == [18, 18, 24]
    assert logged("resumed", "train/loss") == pytest.approx(logged("straight", "train/loss"), abs=1e-5)
    rates = logged("straight", "train/lr")
    assert rates == logged("resumed", "train/lr") and min(rates.values()) == pytest.approx(0.1 / 24)


def test_set_epoch_reaches_a_dataset_inside_torchs_wrappers_once():
    def run():
        data, epochs = points(8), []
        data.set_epoch = epochs.append
        fit("run", ConcatDataset([data, Subset(data, range(8))]), trainer={"max_epochs": 2})
        return epochs

    assert on_ranks(1, run) == [[0, 1]]


def test_an_array_of_objects_is_recognised_by_its_content():
    first, second, other = (np.array([str(number)], object) for number in (1000, 1000, 1001))
    assert digest_of([first]) == digest_of([second]) != digest_of([other])


def test_a_samples_index_is_not_balanced_as_if_it_were_its_class():
    data = TensorDataset(*points().tensors, torch.arange(64))
    with pytest.raises(Refusal, match="Put the label last"):
        on_ranks(1, lambda: Trainer(net, loader={"sampler": "balanced"}).batches(data))


def test_ending_a_child_process_does_not_stop_the_job():
    def run():
        for _ in range(8):
            (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])).start()
            child.terminate(), child.join()
            assert child.exitcode == -signal.SIGTERM
        (program := subprocess.Popen(["sleep", "5"], preexec_fn=os.setsid)).terminate()
        assert program.wait() == -signal.SIGTERM
        return fit("run")["status"]

    assert on_ranks(1, run) == ["finished"]


def test_a_run_is_saved_if_the_stop_signal_reaches_its_own_loaders_workers_and_manager_too():
    def run():
        job, shared = Trainer(net, optimizer=SGD, folder="run"), multiprocessing.get_context("fork").Manager().dict()
        for batch in itertools.chain.from_iterable(itertools.repeat(DataLoader(POINTS, 8, num_workers=1))):
            shared["loss"] = job.step(batch).loss
            if job.steps == 1:
                pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
                subprocess.run(["sh", "-c", f"kill {' '.join(map(str, pids))}"], check=True)

    with pytest.raises(Stopped):
        on_ranks(1, run)
    assert steps_saved("run")


def test_a_workers_memory_is_used_again_but_never_while_a_part_of_its_batch_is_kept():
    def send(number):
        values = torch.full([2**15 + 100 * (number % 3)], number)
        return ForkingPickler.loads(ForkingPickler.dumps(SerializedBatch({"x": values}, files)))["x"]

    def file_of(tensor):
        lines = Path("/proc/self/maps").read_text().splitlines()
        return next(line.split()[4] for line in lines if line.startswith(f"{tensor.data_ptr():x}-"))

    files, kept, used = BatchFiles(3), {}, set()
    for number in range(40):
        used.add(file_of(batch := send(number)))
        assert batch.unique().tolist() == [number]
        if number % 8 == 0:
            kept[number] = batch[5:9].numpy()
    assert all(values.tolist() == [number] * 4 for number, values in kept.items()) and len(used) < 20


def test_a_concatenation_follows_the_lengths_of_its_parts():
    data, settings = ConcatDataset([Curriculum(), Curriculum()]), {"batch_size": 32, "max_epochs": 2}
    assert on_ranks(1, lambda: fit("run", data, trainer=settings)["step"]) == [2 + 4]


def test_set_epoch_follows_on_epoch_start_in_a_resume_too():
    def run(stop):
        data, calls = points(), []
        data.set_epoch = lambda epoch: calls.append("dataset")
        announcer = type("Announcer", (), {"on_epoch_start": lambda self, trainer: calls.append("callback")})()
        fit("run", data, callbacks=[announcer, StopsAt(stop)])
        return calls[-2:]

    assert on_ranks(1, run, 2) == on_ranks(1, run, None) == [["callback", "dataset"]]
