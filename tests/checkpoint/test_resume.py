import os
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from harness.checkpoint.folder import set_aside_after
from harness.checkpoint.format.manifest import FORMAT_VERSION
from tests import reference, toys
from tests.running import (
    ENGINES,
    TOY,
    assert_close,
    cli,
    engine_flags,
    latest,
    logged,
    refused,
    start,
    steps_saved,
    stored,
    summary,
    train,
    until,
)
from tests.training.test_validation import CNN

EVERY = ["checkpoint.every=1", "checkpoint.keep=99"]


def assert_same_run(one, other):
    first, second = stored(one), stored(other)
    assert first.keys() == second.keys()
    for part in first:
        assert_close(first[part], second[part], 0)
    for tag in ("train/loss", "train/lr", "train/loss_scale", "val/loss"):
        assert logged(one, tag) == logged(other, tag)
    assert summary(one)["best"] == summary(other)["best"]


def event_counts(run):
    events = [event for path in Path(run, "tensorboard").iterdir() for event in LegacyEventFileLoader(str(path)).Load()]
    return Counter((value.tag, event.step) for event in events for value in event.summary.value)


@pytest.mark.usually("fsdp2")
@pytest.mark.parametrize("engine", ENGINES)
def test_resume_is_bit_identical(engine):
    """Dropout, BatchNorm, augmentation, shuffling, a scale that grows, a schedule and an average, from mid-epoch."""
    settings = [*CNN, *engine_flags(engine), *EVERY, "precision=fp16", "precision.growth_interval=3"]
    settings += ["scheduler=cosine", "trainer.max_steps=8", "trainer.ema_decay=0.9", "trainer.val_every=2"]
    train("whole", *settings)
    train("elsewhere", *settings, "resume=whole/checkpoints/step-00000005", "loader.workers=2")
    assert_same_run("whole", "elsewhere")

    shutil.copytree("whole", "again")
    output = train("again", *settings, "resume=again/checkpoints/step-00000002")
    assert_same_run("whole", "again")
    assert "superseded-1-step-00000008" in output and set(event_counts("again").values()) == {1}
    assert {("train/loss", 1), ("custom_scalars__config__", 0)} <= set(event_counts("again"))


@pytest.mark.exhaustive
def test_a_checkpoint_is_set_aside_under_a_free_name():
    for name in ("step-00000004", "superseded-2-step-00000004"):
        Path(name).mkdir(), Path(name, "manifest.json").write_text(name)
    (moved,) = set_aside_after(Path(), 2)
    assert (moved / "manifest.json").read_text() == "step-00000004"
    assert len(list(Path().glob("superseded-*"))) == 2


def test_going_back_to_a_superseded_checkpoint_brings_back_its_own_best():
    settings = [*EVERY, "trainer.val_every=2", "trainer.monitor_mode=max"]
    train("run", *settings)
    shutil.copytree("run", "first")
    train("run", *settings, "resume=run/checkpoints/step-00000001", "optimizer.lr=0.5")
    train("run", *settings, "resume=run/checkpoints/superseded-1-step-00000006")
    for name in ("run", "first"):
        cli("export", name, f"{name}.pt", "--which", "best")
    assert_close(torch.load("run.pt"), torch.load("first.pt"), 0)
    assert_close(stored("run")["model"], stored("first")["model"], 0)
    assert "perf/step_time_s" in summary("run")["perf"]


def test_one_run_through_every_engine_and_rank_count():
    model = reference.fresh(toys.Lm)
    settings = [f"init.weights={reference.start_weights(model)}", "trainer.shuffle=false", "resume=auto"]
    for leg, (engine, nproc) in enumerate(
        zip([*ENGINES, "fairscale-flat"], [2, 3, 1, 3, 2, 3, 2, 3, 4], strict=True), start=1
    ):
        output = train("run", *settings, *engine_flags(engine), f"launch.nproc={nproc}", f"trainer.max_steps={3 * leg}")
    assert "engine.name: ddp -> fairscale" in output and "ranks: 3 -> 4" in output
    losses, _, optimizer = reference.train(model, reference.in_order(toys.Tokens(), 5), 27, reference.adamw)
    assert [loss for _, loss in logged("run", "train/loss")] == pytest.approx(losses, abs=1e-5)
    assert_close(stored("run")["model"], model.state_dict())
    named = {
        f"state.{name}.{key}": value
        for name, p in model.named_parameters()
        for key, value in optimizer.state[p].items()
    }
    assert_close(stored("run")["optimizer"], named)


def test_no_sample_is_repeated_skipped_or_replayed():
    data = ["data.train._target_=tests.toys.Recorded", "resume=auto", "trainer.drop_last=false"]
    read = []
    for leg, (nproc, batch, steps) in enumerate([(2, 5, 2), (3, 4, 4), (1, 3, 6)]):
        train(
            "run",
            *data,
            f"+data.train.file=read{leg}",
            f"launch.nproc={nproc}",
            f"trainer.batch_size={batch}",
            f"trainer.max_steps={steps}",
        )
        own = Counter(map(int, Path(f"read{leg}").read_text().split()))
        read += (own - Counter({0: nproc})).elements()  # each rank looks at the first sample once, for its shape
    assert sorted(read) == list(range(23)) != read


@pytest.mark.usually("only-skipped-steps", "uneven-streams")
@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.freeze=[blocks.0.up,embed]"],
        ["optimizer=sgd"],
        ["optimizer=sgd", "optimizer.momentum=0.9"],
        ["precision=fp16", "precision.init_scale=2e6", "engine.scaler=fairscale", "trainer.max_steps=10"],
        ["data.train._target_=tests.toys.Stream"],
        ["data.train._target_=tests.toys.Stream", "+data.train.counts=[14,5]"],
    ],
    ids=["frozen", "stateless", "momentum", "only-skipped-steps", "stream", "uneven-streams"],
)
def test_odd_states_round_trip(settings):
    settings = [*settings, *EVERY, "engine=fairscale"]
    train("whole", *settings)
    train("again", *settings, "resume=whole/checkpoints/step-00000002")
    assert_same_run("whole", "again")
    if "precision=fp16" in settings:
        skipped = dict(logged("whole", "train/skipped_steps"))
        assert skipped[2] == 2 and skipped[10] < 10


def test_a_model_or_optimizer_that_does_not_fit_is_refused():
    train("run")
    again = ["train", *TOY, "hydra.run.dir=run", "resume=auto"]
    assert "embed.weight (file [11, 7], model [11, 8])" in refused(*again, "+model.width=8")
    assert "state of AdamW, but this run uses SGD" in refused(*again, "optimizer=sgd")
    assert summary("run")["status"] == "finished" and len(logged("run", "train/loss")) == 6


@pytest.mark.usually("SIGTERM-launcher")
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("SIGTERM", "launcher"),
        ("SIGUSR1", "launcher"),
        ("SIGINT", "all"),
        ("SIGTERM", "all"),
        ("SIGUSR1", "rank"),
        ("SIGHUP", "all"),
    ],
)
def test_a_signal_saves_and_stops(name, target):
    import psutil

    number, settings = getattr(signal, name), ["trainer.max_steps=9", "+model.dropout=0.2", "loader.workers=1"]
    job = start("run", *settings, "model._target_=tests.toys.Faulty", "+model.how=wait")
    until(Path("waiting").exists)
    if target == "all":
        os.killpg(job.pid, number)
    else:
        os.kill(job.pid if target == "launcher" else psutil.Process(job.pid).children()[0].pid, number)
    Path("go").touch()
    assert "resume=auto" in job.wait(128 + number)
    assert (summary("run")["status"], summary("run")["step"], steps_saved("run")) == ("stopped", 3, [3])
    train("run", *settings, "resume=auto")
    train("whole", *settings)
    assert_same_run("run", "whole")


def test_a_second_interrupt_stops_at_once():
    job = start("run", "model._target_=tests.toys.Faulty", "+model.how=wait")
    until(Path("waiting").exists)
    for _ in range(2):
        time.sleep(0.5)  # signals that arrive together count as one
        os.kill(job.pid, signal.SIGINT)
    job.wait(130)
    assert summary("run")["status"] == "stopped" and not Path("go").exists()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_checkpoint_of_each_format_version_opens_whole(version):
    shutil.copytree(Path(__file__).with_name(f"format-{version}"), "old")
    assert f"format version {version}" in cli("inspect", "old")
    cli("eval", "checkpoint=old", "hydra.run.dir=evaluated")
    metrics = {name: value for name, value in summary("evaluated")["metrics"].items() if name.startswith("val/")}
    assert metrics == pytest.approx(summary("old")["metrics"], abs=1e-5)
    before = stored("old")
    cli("export", "old", "average.pt")
    assert_close({name: torch.load("average.pt")[name] for name in before["ema"]}, before["ema"], 0)
    cli("export", "old", "weights.pt", "--no-ema")
    assert_close(torch.load("weights.pt"), before["model"], 0)

    model = toys.Lm()
    model.load_state_dict(before["model"])

    def restored(groups):
        optimizer = reference.adamw(groups)
        for name, parameter in model.named_parameters():
            keys = [key for key in ("step", "exp_avg", "exp_avg_sq") if f"state.{name}.{key}" in before["optimizer"]]
            optimizer.state[parameter] = {key: before["optimizer"][f"state.{name}.{key}"] for key in keys}
        return optimizer

    reference.train(model, [[toys.Tokens()[index] for index in range(10, 15)]], 1, restored)
    train("old", "resume=auto", "trainer.shuffle=false", "trainer.max_steps=3", "trainer.ema_decay=0.9")
    assert_close(stored(latest("old"))["model"], model.state_dict())
