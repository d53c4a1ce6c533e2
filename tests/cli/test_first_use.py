"""What a newcomer's first commands get wrong must not pass in silence."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from harness import Refusal
from harness.config import targets
from harness.data.formats.locations import find_files
from tests.running import cli, refused, stored

CONFIG = """
model: {_target_: torch.nn.Linear, in_features: 2, out_features: 1}
task: {_target_: tests.cli.test_first_use.Broadcasting}
data:
  train: {_target_: tests.cli.test_first_use.points}
  val: {_target_: tests.cli.test_first_use.points}
engine: {name: ddp}
trainer: {batch_size: 4, max_steps: 2, check_first_step: false}
launch: {nproc: 1}
"""


def points():
    inputs = torch.arange(16.0).view(8, 2) / 16
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1))


class Broadcasting:
    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


@pytest.fixture
def own():
    Path("own").mkdir()
    Path("own/config.yaml").write_text(CONFIG)
    return "--config-dir=own"


def test_a_choice_that_a_file_overrules_is_refused(own):
    output = cli("train", own, "task=regression", "optimizer=sgd", "hydra.run.dir=run", status=2)
    assert "task=regression is overruled: config.yaml sets task._target_ to tests.cli" in output
    assert "engine=fsdp1 is overruled" in cli("train", own, "engine='fsdp1'", "hydra.run.dir=run", status=2)
    output = cli("train", own, "-m", "task=regression,classification", "hydra.sweep.dir=sweep", status=2)
    assert "is overruled" in output and not list(Path("sweep").glob("*/checkpoints/*"))


def test_torchs_warning_is_shown_and_a_task_with_only_a_loss_gets_predictions(own):
    output = cli("train", own, "resume=auto")
    (warning,) = [line for line in output.splitlines() if "incorrect results due to broadcasting" in line]
    assert warning.startswith("warning: ") and "test_first_use.py" in warning
    assert "set hydra.run.dir" in output and "inherit" not in output
    (run,) = Path("outputs").glob("*/*")
    assert "set hydra.run.dir" not in cli("train", own, "resume=auto", f"hydra.run.dir={run}")

    cli("eval", f"checkpoint={run}", "predictions=rows.jsonl", "launch.nproc=2", "hydra.run.dir=eval")
    weights = stored(run)["model"]
    expected = points().tensors[0] @ weights["weight"].T + weights["bias"]
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    torch.testing.assert_close(torch.tensor([row["prediction"] for row in rows]), expected)


def test_verify_says_that_one_rank_splits_nothing(own):
    output = cli("verify", own, "verify.steps=1", "hydra.run.dir=run")
    assert "splits nothing; set launch.nproc=2" in output and "weights, the unsplit batch" not in output


def test_text_with_the_default_task_gets_a_note():
    Path("story.txt").write_text("Once upon a time. " * 300)
    settings = ["data.seq_len=8", "trainer.batch_size=2", "trainer.max_steps=1", "launch.nproc=1", "engine=ddp"]
    assert "set task=causal_lm" in cli("train", "model=gpt_tiny", "data=text", "data.path=story.txt", *settings)


def test_errors_name_the_cure(own, monkeypatch):
    assert "without checkpoint=" in refused("export", "checkpoint=run", "model.pt")
    assert "+optimizer" not in refused("train", own, "optimizer.learning_rate=0.1")
    Path("story.txt").touch()
    with pytest.raises(Refusal, match=r"Did you mean story\.txt"):
        find_files("stroy.txt", "data.path", (".txt",))
    monkeypatch.setitem(sys.modules, "timm", None)
    Path("needs_timm.py").write_text("import timm")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(Refusal, match="Install the timm extra"):
        targets.locate("needs_timm.build", "model")
