"""The CUDA path, on every GPU of the machine. Tests start new interpreters, as CUDA does not survive a fork."""

import subprocess
import sys

import pytest
import torch

import harness
from tests import reference, toys
from tests.conftest import ORIGINAL_ENVIRONMENT
from tests.engines.test_equivalence import Recurrent, check, expect, run
from tests.engines.test_precision import survive_a_nan
from tests.running import ENGINES, ROOT, TOY, assert_close, stored, summary
from tests.training.test_validation import CNN

ENVIRONMENT = ORIGINAL_ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
pytestmark = pytest.mark.cuda


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def needs_a_gpu():
    if python("-c", "import torch; print(torch.cuda.device_count())").strip() == "0":
        pytest.skip("there is no GPU")


def compare_all():
    """On each rank."""
    half = {"name": "fp16", "init_scale": 1024}
    for name, engine in ENGINES.items():
        check(run(engine), torch.load("adamw.pt"), 1e-4)
        check(run(engine, reference.sgd, Recurrent), torch.load("recurrent.pt"), 1e-4)
        survive_a_nan(engine)
        options = [{}, {"activation_checkpointing": True}]
        options += [{"cpu_offload": True}, {"sharding": "grad_op"}] * (name != "ddp")
        options += [{"scaler": "fairscale", "cpu_offload": True}] * name.startswith("fairscale")
        options += [{"compile": True}] * (name == "fsdp2")
        for option in options:
            for precision, tolerance in (("fp32", 1e-4), ("bf16", 3e-2), (half, 4e-3)):
                result = run(engine | option, reference.sgd, precision=precision, micro_batch_size=2)
                check(result, torch.load("sgd.pt"), tolerance)


def test_every_engine_and_option_matches_plain_pytorch():
    torch.save(expect(), "adamw.pt")
    torch.save(expect(reference.sgd), "sgd.pt")
    torch.save(expect(reference.sgd, Recurrent), "recurrent.pt")
    python("-m", __name__)


def test_resume_is_exact_and_the_checkpoint_loads_on_cpu():
    settings = ["-m", "harness", "train", *TOY, *CNN, "launch.nproc=null", "launch.device=cuda", "loader.workers=1"]
    settings += ["trainer.deterministic=true", "trainer.channels_last=true", "checkpoint.every=2", "checkpoint.keep=9"]
    python(*settings, "hydra.run.dir=whole")
    python(*settings, "hydra.run.dir=again", "resume=whole/checkpoints/step-00000002")
    assert summary("whole")["device"] == "cuda" and summary("whole")["precision"] != "fp32"
    assert_close(stored("again")["model"], stored("whole")["model"], 0)
    model, data = toys.Cnn().eval(), toys.Images(9, seed=1)
    model.load_state_dict(stored("whole")["model"])
    assert summary("whole")["metrics"]["val/loss"] == pytest.approx(
        reference.mean_loss(model, list(data)).item(), abs=0.03
    )


if __name__ == "__main__":
    harness.launch(compare_all, device=sys.argv[1] if sys.argv[1:] else "cuda")
