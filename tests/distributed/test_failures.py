"""No silent hang: each way that a rank can fail ends the job, with the cause in the last ten lines."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from harness import HarnessError, Trainer
from harness.checkpoint.format import dcp
from tests import toys
from tests.checkpoint.test_resume import assert_same_run
from tests.running import (
    TOY,
    assert_close,
    engine_flags,
    on_ranks,
    refused,
    start,
    stored,
    summary,
    train,
    until,
)

FAULTY = "model._target_=tests.toys.Faulty"


def last_lines(output):
    assert output.count("error:") == 1 and "Traceback" not in output and "Connection" not in output, output
    return "\n".join(output.splitlines()[-10:])


@pytest.mark.usually("raise-*", "SIGKILL-*", "hang-fairscale-*")
@pytest.mark.parametrize(
    ("how", "engine", "phrases"),
    [
        ("raise", "fsdp2", ["rank 1 on", "step 3 (forward)", "toys.py", "ValueError: the planted fault"]),
        ("memory", "fsdp1", ["rank 1 on", "trainer.micro_batch_size", "activation_checkpointing"]),
        ("SIGKILL", "fairscale", ["rank 1 on", "killed by SIGKILL", "out of memory"]),
        ("SIGSEGV", "fsdp2", ["rank 1 on", "killed by SIGSEGV", "in misbehave: os.kill"]),
        (40, "fsdp2", ["rank 1 on", "killed by signal 40"]),
        ("exit", "fsdp2", ["rank 1 on", "exited with status 7"]),
        ("hang", "fairscale", ["rank 1 on", "step 3 (forward) is stuck at", "time.sleep(1000)", "rank 0, 2 waits"]),
        ("hang", "fsdp1", ["rank 1 on", "time.sleep(1000)", "rank 0, 2 waits"]),
        (
            "SIGSTOP",
            "fsdp2",
            ["rank 1 on", "step 3 (forward) is frozen at", "in misbehave: os.kill", "rank 0, 2 waits"],
        ),
    ],
)
def test_a_fault_in_the_model(how, engine, phrases):
    timeout = 3 if how in ("hang", "SIGSTOP") else 600
    settings = [FAULTY, f"+model.how={how}", f"engine={engine}", f"launch.timeout_s={timeout}", "launch.nproc=3"]
    report = last_lines(train("run", *settings, status=1))
    assert all(phrase in report for phrase in phrases), report
    assert summary("run")["status"] == "failed" and phrases[-1] in summary("run")["error"]


@pytest.mark.usually("hang-time.sleep(1000)-2", "raise-the planted fault-0")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("how", "line"), [("hang", "time.sleep(1000)"), ("raise", "the planted fault")])
def test_a_fault_in_the_data(how, line, workers):
    data = ["data.train._target_=tests.toys.FaultyTokens", f"+data.train.how={how}", "trainer.shuffle=false"]
    report = last_lines(train("run", *data, f"loader.workers={workers}", "launch.timeout_s=3", status=1))
    assert "rank 1 on" in report and line in report and "data" in report


@pytest.mark.usually("False")
@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_stuck_save(asynchronous):
    def sabotage():
        real = dcp.write_chunks
        dcp.write_chunks = lambda folder, rank, chunks: toys.misbehave("hang") if rank else real(folder, rank, chunks)

    output = train("run", f"checkpoint.asynchronous={asynchronous}", "launch.timeout_s=3", status=1, before=sabotage)
    assert "rank 1 on" in last_lines(output) and "(save) is stuck" in output


class Slow(toys.Tokens):
    """Takes longer than the timeout to download, and to validate."""

    def __init__(self, length, seed):
        super().__init__(length, seed)
        for _ in range(12 if not Path("downloaded").exists() else 0):
            Path("downloaded").write_bytes(bytes(1000))
            time.sleep(0.25)

    def __getitem__(self, index):
        time.sleep(0.6)
        return super().__getitem__(index)


def test_slow_work_that_makes_progress_is_no_hang():
    train("run", f"data.val._target_={__name__}.Slow", "launch.timeout_s=2", "trainer.max_steps=1")
    assert summary("run")["status"] == "finished"


@pytest.mark.parametrize(
    ("action", "name"),
    [
        (lambda job: job.validate(toys.Tokens()), "validate"),
        (lambda job: job.save("saved"), "save"),
        (lambda job: job.state_dict(), "gather the state dict"),
    ],
)
@pytest.mark.parametrize("others", ["a training step", "finish"])
def test_a_rank_that_acts_alone_is_named_at_once(action, name, others):
    def run():
        job = Trainer(toys.Lm, "causal_lm", engine="fairscale", trainer={"batch_size": 4})
        batches = job.batches(toys.Tokens())
        job.step(next(batches))
        if job.rank == 0:
            action(job)
        if others != "finish":
            job.step(next(batches))

    with pytest.raises(HarnessError) as caught:
        on_ranks(2, run, timeout_s=10**6)
    assert f"rank 0 went to {name}" in str(caught.value) and f"rank 1 went to {others}" in str(caught.value)


class Experts(toys.Lm):
    """From the third step on, each rank runs a block of its own. They have one size, so no collective would notice."""

    calls = 0

    def forward(self, tokens):
        self.calls += 1
        return self.head(self.blocks[dist.get_rank() if self.calls > 2 else 0](self.embed(tokens)))


@pytest.mark.usually("fairscale-flat")
@pytest.mark.parametrize("engine", ["fairscale-flat", "fsdp1", "fsdp2"])
def test_units_that_only_some_ranks_run_train_as_they_do_unsharded(engine):
    flags = [f"model._target_={__name__}.Experts", "optimizer=sgd"]
    assert "note: ranks run different units" in train("run", *flags, *engine_flags(engine))
    train("whole", *flags, "engine=ddp")
    assert_close(stored("run")["model"], stored("whole")["model"])


def test_mismatched_collectives_of_the_users_own_are_reported():
    def run():
        if dist.get_rank() == 0:
            dist.recv(torch.zeros(1), 1)
        dist.barrier()

    with pytest.raises(HarnessError, match=r"(?s)rank 0 waits.*rank 1 waits.*different collective calls"):
        on_ranks(2, run, timeout_s=1)


def uneven(seed, length):
    return toys.Tokens(length + dist.get_rank(), seed)


def test_datasets_of_different_lengths_are_refused():
    assert "9 samples on rank 0 but 10 on rank 1" in refused("train", *TOY, f"data.val._target_={__name__}.uneven")


@pytest.mark.usually("SIGKILL")
@pytest.mark.parametrize("how", ["raise", "SIGKILL", "hang"])
def test_a_restart_ends_with_the_same_weights(how):
    settings = ["+model.dropout=0.2", "checkpoint.every=2", "checkpoint.asynchronous=false"]
    fault = [FAULTY, f"+model.how={how}", "+model.at=4", "+model.once=true", "launch.timeout_s=3"]
    output = train("run", *settings, *fault, "launch.max_restarts=1")
    assert "Restart 1 of 1" in output and "resumed at step 2" in output
    train("whole", *settings)
    assert_same_run("run", "whole")


def test_restarts_run_out():
    assert train("run", FAULTY, "+model.how=raise", "launch.max_restarts=2", status=1).count("Restart ") == 2


@pytest.mark.usually("True")
@pytest.mark.parametrize("killed", [True, False])
def test_only_loopback_is_listened_on_and_nothing_outlives_the_launcher(killed):
    job = start("run", FAULTY, "+model.how=wait", "loader.workers=1")
    until(Path("waiting").exists)
    family = psutil.Process(job.pid).children(recursive=True)
    sockets = [sock for process in [psutil.Process(job.pid), *family] for sock in process.net_connections()]
    assert len(family) == 4 and {sock.laddr.ip for sock in sockets if sock.status == "LISTEN"} == {"127.0.0.1"}
    if killed:
        os.kill(job.pid, signal.SIGKILL)
    else:
        Path("go").touch()
    job.wait(-9 if killed else 0)

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(lambda: all(map(gone, family)))
