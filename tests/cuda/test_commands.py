"""The commands on CUDA: stop signals, resume, evaluation, which GPUs a job takes, and a GPU that hangs."""

import os
import pickle
import re
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness.planning.costs import peak_tflops
from tests import reference, toys
from tests.checkpoint.test_resume import assert_same_run
from tests.cuda import simulator
from tests.cuda.gpus import Gpus, one_or_two
from tests.distributed.test_stopping import INTERRUPTED
from tests.running import ROOT, TOY, assert_close, cli, engine_flags, free_port, logged, steps_saved, stored, summary

pytestmark = pytest.mark.cuda
TRAIN = [ROOT / "train.py", *TOY, "launch.nproc=null"]


@pytest.mark.exhaustive
def test_a_stop_between_micro_batches_a_resume_and_eval():
    gpus = Gpus(one_or_two())
    settings = [*TRAIN, *INTERRUPTED, "trainer.deterministic=true", "loader.workers=1", "trainer.ema_decay=0.5"]
    in_second_step = f"+task.at={8 // gpus.count + 1}"
    assert f"{gpus.count} on cuda" in gpus.python(*settings, in_second_step, "hydra.run.dir=run", status=143)
    assert steps_saved("run") == [1]
    gpus.python(*settings, "~task.at", "hydra.run.dir=run")
    gpus.python(*settings, "hydra.run.dir=whole")
    assert_same_run("run", "whole")
    gpus.python(ROOT / "eval.py", "checkpoint=run", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == summary("run")["metrics"] and summary("eval")["precision"] != "fp32"

    cli("eval", "checkpoint=run", "hydra.run.dir=cpu", "precision=fp32")
    model = toys.Cnn().eval()
    model.load_state_dict(stored("run")["model"] | stored("run")["ema"])
    expected = reference.mean_loss(model, list(toys.Images(9, seed=1))).item()
    assert summary("cpu")["metrics"]["val/loss"] == pytest.approx(expected, abs=1e-5)
    assert summary("run")["metrics"]["val/loss"] == pytest.approx(expected, abs=0.03)


@pytest.mark.exhaustive
def test_the_byte_gpt_trains_natively_in_bf16_with_compile_and_evaluates_to_its_logged_number():
    gpus = Gpus(one_or_two())
    job = [ROOT / "train.py", "+experiment=gpt_bytes", "precision=bf16", "engine.compile=true", "launch.nproc=null"]
    gpus.python(*job, "trainer.max_steps=6", "trainer.log_every=1", "trainer.max_val_samples=9", "hydra.run.dir=run")
    losses = [loss for _, loss in logged("run", "train/loss")]
    assert summary("run")["schedule"] == "native" and losses[-1] < losses[0] - 0.1
    gpus.python(ROOT / "eval.py", "checkpoint=run", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == summary("run")["metrics"]


def test_a_signal_saves_at_the_end_of_its_own_step_and_idle_gpus_are_noted():
    """The host runs a step ahead of the GPU here. The shipped CNN also has to train deterministically."""
    job = [ROOT / "train.py", "+experiment=cnn_digits", "launch.device=cuda", "launch.nproc=1", "hydra.run.dir=run"]
    job += ["trainer.deterministic=true", f"+callbacks.signal._target_={__name__}.SignalAtStep2"]
    gpus = Gpus(one_or_two())
    output = gpus.python(*job, status=143)
    assert steps_saved("run") == [2] and ("uses 1 of the 2 GPUs that it was given" in output) == (gpus.count == 2)


class SignalAtStep2:
    makes_requests = False

    def on_before_update(self, trainer):
        if trainer.steps == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.6)


@pytest.mark.exhaustive
def test_one_task_a_node_starts_a_rank_for_each_gpu():
    """The job's one task is a pod that is told only RANK and WORLD_SIZE."""
    pod = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    output = Gpus(2).python(*TRAIN, "trainer.max_steps=1", "hydra.run.dir=run", **pod)
    assert summary("run")["world_size"] == 2 and "note:" not in output


@pytest.mark.exhaustive
def test_more_ranks_than_gpus_under_torchrun_are_refused():
    gpus = Gpus(1)
    place = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    tasks = [gpus.start(*TRAIN, RANK=rank, LOCAL_RANK=rank, **place) for rank in "01"]
    assert "ranks 0 and 1 would share one GPU" in "".join(gpus.finish(task, status=2) for task in tasks)


ASKS_FOR_CUDA = """
import torch
from tests import toys
from tests.cuda import simulator

torch.cuda.is_available()

class Model(toys.Lm):
    def forward(self, tokens):
        assert tokens.is_cuda or not (simulator.counter("opened_devices") or torch.cuda.is_initialized())
        return super().forward(tokens)
"""


def test_a_cpu_job_leaves_the_gpus_alone():
    Path("asks.py").write_text(ASKS_FOR_CUDA)
    Gpus(1).python(*TRAIN, "model._target_=asks.Model", "launch.device=cpu", "launch.nproc=2", "hydra.run.dir=run")
    assert summary("run")["device"] == "cpu"


class HungGpu(toys.Faulty):
    def forward(self, tokens):
        self.calls += 1
        if self.calls == self.at and dist.get_rank() == self.rank:
            simulator.hang()
        return toys.Lm.forward(self, tokens)


class HungInBackward(toys.Faulty):
    def forward(self, tokens):
        self.calls += 1
        logits = toys.Lm.forward(self, tokens)
        if self.calls == self.at and dist.get_rank() == self.rank:
            logits.register_hook(lambda _: simulator.hang())
        return logits


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("engine", "model", "timing"),
    [
        *((engine, "HungGpu", "0") for engine in ("fsdp2", "ddp", "fsdp2-native")),
        *((engine, "HungInBackward", "0") for engine in ("fairscale", "fsdp2-native", "ddp-native")),
        ("fsdp2", "HungGpu", "1"),
    ],
)
def test_a_hung_gpu_is_named_and_the_flight_recorder_is_dumped(engine, model, timing):
    settings = [f"model._target_={__name__}.{model}", "+model.how=null", "launch.timeout_s=8", *engine_flags(engine)]
    variables = {"TORCH_NCCL_ENABLE_TIMING": timing} if timing == "1" else {}
    output = Gpus(2, must_simulate=True).python(*TRAIN, *settings, "hydra.run.dir=run", status=1, **variables)
    assert re.search("rank 1 on .* has a hung GPU", output) and output.count("has a hung GPU") == 1, output
    assert "rank 0 waits" in output
    for rank, state in enumerate(("started" if variables else "scheduled", "scheduled")):
        entries = pickle.loads(Path(f"run/logs/nccl-trace-{rank}").read_bytes())["entries"]
        assert next(entry["state"] for entry in entries if entry["state"] != "completed") == state
        assert "nccl:gather" in [entry["profiling_name"] for entry in entries[:8]], "it is warmed up at the start"


@pytest.mark.exhaustive
def test_the_fairscale_script_and_its_port_give_the_same_weights():
    gpus, example = Gpus(2), ROOT / "examples" / "from_fairscale"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    outputs = [gpus.python(*arguments) for arguments in ([*torchrun, example / "before.py"], [example / "after.py"])]
    accuracies = [output.partition("accuracy ")[2].split()[0] for output in outputs]
    assert_close(torch.load("after.pt"), torch.load("before.pt"), 5e-4)
    assert float(accuracies[0]) == pytest.approx(float(accuracies[1]), abs=0.01) and float(accuracies[1]) > 0.9


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
    ],
)
def test_only_whole_known_cards_have_a_peak(name, tflops):
    assert peak_tflops(name) == tflops
