"""Machines with little shared memory, few open files, or a file system with no locks."""

import errno
import fcntl
import gc
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data._utils.collate import default_collate, default_collate_fn_map

from harness import files
from harness.config.schema import LoaderConfig
from harness.data.loading.transport import BatchFiles, SerializedBatch
from harness.data.loading.workers import Loader
from harness.distributed.world import current_world
from tests import toys
from tests.checkpoint.test_resume import assert_same_run
from tests.distributed.test_launchers import as_srun_tasks
from tests.running import ROOT, TOY, cli, on_ranks, refused, start, summary, train, until


class Heavy(toys.Tokens):
    """Each sample comes with `count` more tensors of `size` floats."""

    def __init__(self, count, size):
        super().__init__()
        self.count, self.size = count, size

    def __getitem__(self, index):
        tokens, labels = super().__getitem__(index)
        return {"tokens": tokens, "labels": labels, "more": [torch.full((self.size,), index)] * self.count}


def heavy(count, size):
    return [f"data.train._target_={__name__}.Heavy", f"+data.train.count={count}", f"+data.train.size={size}"]


def limit_files(soft, hard):
    gc.collect()  # a forked command inherits the files that earlier tests have not yet let go of
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.exhaustive
def test_batches_of_more_tensors_than_there_may_be_open_files():
    train("run", *heavy(400, 64), "loader.workers=1", before=limit_files(256, 256))
    train("plain")
    assert_same_run("run", "plain")


@pytest.mark.exhaustive
def test_batches_larger_than_shared_memory():
    small = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"',
        "sh",
    ]
    if not shutil.which("unshare") or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    command = [sys.executable, ROOT / "train.py", *TOY, *heavy(2, 2**18), "loader.workers=2", "hydra.run.dir=run"]
    subprocess.run([*small, *command], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=200)
    train("plain")
    assert_same_run("run", "plain")


@given(
    st.lists(
        st.tuples(st.sampled_from([torch.bool, torch.bfloat16, torch.int64]), st.lists(st.integers(0, 40), max_size=3))
    )
)
def test_a_serialized_batch_brings_every_tensor_as_it_was(kinds):
    tensors = [torch.arange(torch.Size(shape).numel()).to(dtype).view(shape) for dtype, shape in kinds]
    images = torch.arange(240.0).view(2, 3, 5, 8).contiguous(memory_format=torch.channels_last)
    batch = {"tensors": tensors, "views": (images, images[:, 1], images[0, 0, 0].expand(2, 8)), "range": range(3)}
    batch["others"] = [
        images[1, 1:],
        torch.fft.rfft(images).conj(),
        torch.ones(2**15).share_memory_()[: len(kinds) ** 5],
    ]
    unpack, arguments = SerializedBatch(batch, BatchFiles()).__reduce__()
    arrived = unpack(*arguments)
    torch.testing.assert_close(arrived, batch, rtol=0, atol=0)
    assert arrived["views"][0].stride() == images.stride()


def test_a_worker_takes_no_shared_memory_and_keeps_the_users_way_to_stack():
    def fetch(size):
        batch = default_collate([torch.full((size,), 1.0), torch.full((size,), 2.0)])
        return batch.is_shared(), batch.sum().item()

    def run():
        usual = list(Loader(fetch, [3, 2**15], LoaderConfig(workers=1), current_world()))
        default_collate_fn_map[torch.Tensor] = lambda batch, **_: -torch.stack(batch)
        return usual, list(Loader(fetch, [3], LoaderConfig(workers=1), current_world()))

    assert on_ranks(1, run)[0] == ([(False, 9), (False, 3 * 2**15)], [(False, -9)])


class Hoarding(toys.Tokens):
    def __getitem__(self, index):
        self.files = [open(os.devnull) for _ in range(300)]  # noqa: SIM115
        return super().__getitem__(index)


def test_the_soft_limit_is_raised_and_the_hard_one_is_named():
    settings = [f"data.val._target_={__name__}.Hoarding", "trainer.max_steps=1", "loader.workers=1"]
    train("run", *settings, before=limit_files(256, 2048))
    output = train("failed", *settings, status=1, before=limit_files(256, 256))
    assert "The limit on open files is 256" in output and "ulimit -n" in output and "collate" not in output
    output = cli("train", *TOY, "launch.nproc=50", status=2, before=limit_files(256, 256))
    assert "50 ranks need about" in output and "ulimit -n" in output


def test_more_ranks_than_a_machine_could_run_are_refused():
    assert "more ranks than this machine can run" in refused("train", *TOY, "launch.nproc=10000")


def test_a_rank_and_its_supervisor_have_two_connections_to_the_store():
    waits = ["train", *TOY, "model._target_=tests.toys.Faulty", "+model.how=wait", "checkpoint.every=1"]
    tasks = as_srun_tasks(waits, waits)
    until(Path("waiting").exists)
    (port,) = (sock.laddr.port for sock in psutil.Process(tasks[0].pid).net_connections() if sock.status == "LISTEN")
    family = [psutil.Process(tasks[1].pid), *psutil.Process(tasks[1].pid).children(recursive=True)]
    sockets = [sock for process in family for sock in process.net_connections()]
    assert len({sock.laddr for sock in sockets if sock.raddr[1:] == (port,)}) == 2
    Path("go").touch()
    for task in tasks:
        task.wait()


@pytest.fixture
def no_locks(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(files, "_LEASE_S", 3.0)


@pytest.mark.exhaustive
def test_without_locks_a_live_job_keeps_its_folder_and_a_killed_one_loses_it(no_locks):
    job = start("run", "model._target_=tests.toys.Faulty", "+model.how=wait")
    until(Path("waiting").exists)
    assert "another job is running" in refused("train", *TOY, "hydra.run.dir=run", "resume=auto")
    os.killpg(job.pid, 9)
    job.wait(-9)
    train("run", "resume=auto")
    assert summary("run")["status"] == "finished" and not Path("run/.lock.lease").exists()
