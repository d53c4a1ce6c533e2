import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.test_images import write_idx
from tests.running import ROOT, cli, logged, summary, train

EXPERIMENTS = sorted(path.stem for path in (ROOT / "conf" / "experiment").glob("*.yaml"))
EXPERIMENTS = [name for name in EXPERIMENTS if not name.endswith("_imagenet")]  # tests/vision runs these
SMALL = {"cnn_digits": [], "gpt_bytes": [], "cnn_fashion": ["data.root=idx"], "vit_fashion": ["data.root=idx"]}
SMALL |= {"digit_tags": [], "digit_values": [], "digit_masks": [], "digit_student": ["task.teacher_weights=teacher"]}
SMALL |= {"digit_gan": [], "digit_diffusion": []}
SMALL["muon_fashion"] = ["data.root=idx"]
SMALL["resnet_cifar10"] = ["data=digits", "model.width=4"]


@pytest.mark.usually(
    "cnn_digits",
    "digit_diffusion",
    "digit_masks",
    "digit_student",
    "gpt_1b",
    "gpt_bytes",
    "muon_fashion",
    "vit_fashion",
)
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_runs_or_composes(name):
    if name not in SMALL:
        assert "harness.models.gpt.GPT" in cli("train", f"+experiment={name}", "--cfg", "job", "--resolve")
        assert "peak" in cli("plan", f"+experiment={name}", "model.layers=2")
        return
    write_idx("idx")
    if name == "digit_student":
        cli("train", "debug=step", "+experiment=cnn_digits", "hydra.run.dir=teacher")
    cli("train", "debug=step", f"+experiment={name}", *SMALL[name], "trainer.batch_size=8", "hydra.run.dir=run")
    assert (summary("run")["status"], summary("run")["step"], summary("run")["metrics"]["val/samples"]) == (
        "finished",
        1,
        16,
    )


@pytest.mark.exhaustive
def test_the_demo_learns_and_prints_a_command_that_works():
    output = cli("train", "+experiment=cnn_digits", "hydra.run.dir=run")
    assert summary("run")["metrics"]["val/accuracy"] >= 0.97 and len(output.splitlines()) < 30
    assert sorted(os.listdir("run/logs")) == ["rank-0.log", "rank-1.log"]
    cli("eval", *output.partition(" eval ")[2].splitlines()[0].split(), "hydra.run.dir=eval")
    assert summary("eval")["metrics"]["val/accuracy"] == summary("run")["best"]["value"]


def test_a_vit_validates_at_another_resolution():
    write_idx("idx")
    flags = ["data.root=idx", "data.val_size=42", "trainer.batch_size=8", "engine=fairscale", "launch.nproc=2"]
    cli("train", "+experiment=vit_fashion", "+debug=step", *flags, "hydra.run.dir=run")
    assert summary("run")["metrics"]["val/loss"] < 5


def test_overfitting_one_batch():
    cli(
        "train",
        "+experiment=cnn_digits",
        "+debug=overfit",
        "trainer.batch_size=8",
        "launch.nproc=1",
        "hydra.run.dir=run",
    )
    assert logged("run", "train/loss")[-1][1] < 0.01


def test_the_single_process_preset_runs_in_the_calling_process():
    def note_pid():
        Path("pid").write_text(str(os.getpid()))

    train("run", "+debug=single", f"model._target_={__name__}.model_in_caller", before=note_pid)
    assert summary("run")["world_size"] == 1


def model_in_caller():
    from tests.toys import Lm

    assert Path("pid").read_text() == str(os.getpid())
    return Lm()


def test_a_terminal_gets_a_progress_bar():
    reader, writer = pty.openpty()

    def attach():
        os.environ.update(TERM="xterm", COLUMNS="120")
        os.dup2(writer, 1)

    train("run", before=attach)
    screen = b""
    while b"step 6/6" not in screen:
        screen += os.read(reader, 10**5)
    assert "━" in screen.decode(errors="replace") and b"tokens/s" in screen and b"left" in screen


def test_performance_figures_and_a_trace():
    sizes = ["model.layers=2", "model.width=16", "data.seq_len=8", "trainer.batch_size=4", "trainer.max_steps=6"]
    cli(
        "train",
        "+experiment=gpt_bytes",
        *sizes,
        "trainer.max_val_samples=4",
        "log.peak_tflops=1",
        "log.profile_steps=2",
        "hydra.run.dir=run",
    )
    perf = summary("run")["perf"]
    flops_a_token = 6 * (2 * 12 * 16**2 + 256 * 16) + 12 * 2 * 16 * 8  # weights, then attention
    assert perf["perf/mfu"] == pytest.approx(perf["perf/tokens_per_s"] * flops_a_token / 1e12)
    assert {"perf/data_wait_s", "perf/checkpoint_stall_s", "perf/peak_memory_mib"} <= set(perf)
    events = json.loads(Path("run/profile/rank-0.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("Optimizer.step") for event in events) == 2


@pytest.mark.exhaustive
def test_the_examples_run():
    done = subprocess.run([sys.executable, ROOT / "examples" / "own_loop.py"], capture_output=True, text=True)
    assert done.returncode == 0 and float(done.stdout.split()[-1]) > 0.9, done.stderr
    folder = ROOT / "examples" / "own_task"
    arguments = ["--config-dir", folder / "conf", "+experiment=waves", "hydra.run.dir=run"]
    cli("train", *arguments, before=lambda: sys.path.append(str(folder)))
    assert summary("run")["best"]["metric"] == "val/mae" and summary("run")["best"]["value"] < 0.15
    arguments[2:] = ["+experiment=pairs", "hydra.run.dir=pairs"]
    cli("train", *arguments, before=lambda: sys.path.append(str(folder)))
    assert summary("pairs")["metrics"]["test/recall"] > 0.8 and logged("pairs", "train/left")


@pytest.mark.exhaustive
def test_a_wheel_works_beside_the_users_own_models_and_conf():
    """Also that the checkout's train.py still works when a wheel is installed."""
    source = Path("source")
    source.mkdir()
    subprocess.run(
        [
            "cp",
            "-r",
            *(
                ROOT / name
                for name in ("harness", "models", "conf", "setup.py", "pyproject.toml", "README.md", "train.py")
            ),
            source,
        ],
        check=True,
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", "./source"], check=True
    )
    for folder in ("models", "conf/experiment"):
        Path(folder).mkdir(parents=True)
    Path("models/mine.py").write_text(
        "import harness.models.cnn as cnn\nassert 'site' in cnn.__file__\nNet = cnn.CNN\n"
    )
    Path("conf/experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults: [override /data: digits]\n"
        "model: {_target_: models.mine.Net, num_classes: auto, in_channels: 1}\n"
    )
    environment = os.environ | {"PYTHONPATH": os.path.abspath("site")}
    command = [sys.executable, "site/bin/harness", "train", "--config-dir", "conf", "+experiment=mine", "+debug=step"]
    subprocess.run([*command, "hydra.run.dir=run"], env=environment, check=True)
    assert summary("run")["status"] == "finished"
    subprocess.run(
        [sys.executable, "source/train.py", "+experiment=gpt_bytes", "--cfg", "job"], env=environment, check=True
    )
