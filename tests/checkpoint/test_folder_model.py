"""Seeded random sequences of commands on one run's folder lose no promised checkpoint and no history."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.checkpoint.test_history import QUICK, damage
from tests.running import TOY, Command, assert_close, steps_saved, stored


class Dies:
    """Kills its rank at the step that the environment names, which is no setting of the run."""

    makes_requests = False

    def on_step_end(self, trainer, stats):
        if str(stats.step) == os.environ.get("DIES_AT"):
            os.kill(os.getpid(), signal.SIGKILL)


def status_of(*arguments, before=None):
    command = Command(*arguments, before=before)
    return command.finish(), command.output


def rows(*names):
    return {line for name in names if Path("run", name).exists() for line in Path("run", name).read_text().splitlines()}


class RunFolder:
    """What the folder must hold, worked out from the commands alone."""

    def __init__(self, generator):
        self.random, self.history, self.promised, self.damaged = generator, set(), set(), set()
        self.settings = {"checkpoint.keep": 3, "trainer.monitor": "val/loss", "data.val.seed": 1, "optimizer.lr": 0.2}

    @property
    def saved(self):
        return steps_saved("run")

    def content(self, step):
        return json.loads(Path(f"run/checkpoints/step-{step:08d}/manifest.json").read_text())

    def train(self, changes=None, dies=False):
        intact = [step for step in self.saved if step not in self.damaged]
        start, changes = max(intact, default=0), changes or {}
        job = ["train", "hydra.run.dir=run", "resume=auto", f"trainer.max_steps={start + self.random.randint(3, 5)}"]
        if not self.saved:
            job += [*TOY, *QUICK, "checkpoint.every=1", "trainer.val_every=1", "checkpoint.asynchronous=false"]
            job += [f"+callbacks.dies._target_={__name__}.Dies"]
            changes = self.settings | changes
        before = self.content(start) if start else None
        planned = {"DIES_AT": str(start + 2)} if dies else {}
        status, output = status_of(
            *job, *(f"{k}={v}" for k, v in changes.items()), before=lambda: os.environ.update(planned)
        )
        if self.saved and not intact and self.damaged:
            assert status == 2, output
            return
        assert status == (1 if dies else 0), output
        self.damaged = {step for step in self.damaged if step <= start}
        old, self.settings = self.settings, self.settings | changes
        if before and self.settings["checkpoint.keep"] < old["checkpoint.keep"]:
            self.promised |= set(intact)
        if before and any(self.settings[key] != old[key] for key in ("trainer.monitor", "data.val.seed")):
            self.promised |= {before["progress"]["best_step"]} & set(intact)
        self.check_settings_and_the_latest(start)

    def check_settings_and_the_latest(self, start):
        last = self.content(self.saved[-1])
        for key, value in self.settings.items():
            section, *inner = key.split(".")
            found = last["config"][section][inner[0]]
            assert (found[inner[1]] if inner[1:] else found) == value, key
        newest = range(max(start + 1, self.saved[-1] - self.settings["checkpoint.keep"] + 1), self.saved[-1] + 1)
        assert {*newest, last["progress"]["best_step"]} <= {*self.saved}

    def kill(self):
        self.train(dies=True)

    def resume_otherwise(self):
        choices = {"checkpoint.keep": [1, 2, 5], "trainer.monitor": ["val/loss", "val/accuracy"]}
        choices |= {"data.val.seed": [1, 2], "optimizer.lr": [0.01, 0.4]}
        key = self.random.choice(list(choices))
        self.train({key: self.random.choice([value for value in choices[key] if value != self.settings[key]])})

    def damage(self):
        """Damage the latest checkpoint, but only if falling back to the one before it would undo no setting."""
        configs = [self.content(step)["config"] for step in self.saved[-2:]]
        if len(configs) == 2 and configs[0] == configs[1] and not self.damaged:
            damage(f"run/checkpoints/step-{self.saved[-1]:08d}")
            self.damaged.add(self.saved[-1])

    def export(self):
        Path("out.pt").unlink(missing_ok=True)
        status, output = status_of("export", "run", "out.pt")
        if self.saved and self.saved[-1] not in self.damaged:
            assert_close(torch.load("out.pt"), stored("run")["model"], 0)
        else:
            assert status == 2 and not Path("out.pt").exists(), output

    def start_afresh(self):
        if self.saved:
            shutil.move("run/checkpoints", "away")
            assert status_of("train", *TOY, *QUICK, "hydra.run.dir=run")[0] == 2
            shutil.move("away", "run/checkpoints")

    def check(self):
        assert self.promised <= {*self.saved}
        before, self.history = self.history, rows("metrics.jsonl", "superseded-metrics.jsonl")
        assert before <= self.history
        steps = [row["step"] for row in map(json.loads, rows("metrics.jsonl")) if "train/loss" in row]
        assert sorted(steps) == list(range(1, len(steps) + 1))


@pytest.mark.usually("0", "6")
@pytest.mark.parametrize("seed", range(8))
def test_nothing_that_a_setting_keeps_is_gone_and_no_history_is_lost(seed):
    folder = RunFolder(generator := random.Random(seed))
    actions = [folder.train, folder.kill, folder.damage, folder.damage, folder.export, folder.start_afresh]
    for action in [folder.train, *generator.sample([*actions, *[folder.resume_otherwise] * 4], 10), folder.train]:
        print(action.__name__)
        action()
        folder.check()
