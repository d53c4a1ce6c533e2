import json
import os
import struct
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
import torch
import wandb  # noqa: F401  (once, rather than in each job)
from wandb.proto.wandb_internal_pb2 import Record

from harness import Stopped
from harness.reporting.loggers import group
from tests.checkpoint.test_resume import assert_same_run
from tests.running import TOY, cli, logged, refused, summary, train
from tests.training.test_validation import CNN


def flag(kind):
    return f"+loggers.mine._target_={__name__}.{kind.__name__}"


class Buffered:
    """A logger that has only `log_metrics`, draws random numbers, and never flushes its file."""

    def __init__(self):
        self.file = open(f"log-{os.environ['RANK']}", "w")  # noqa: SIM115

    def log_metrics(self, metrics, step):
        torch.rand(1)
        self.file.write(json.dumps({"step": step, **metrics}) + "\n")
        metrics.clear()


def test_a_logger_gets_every_value_on_rank_0_and_changes_nothing():
    train("run", *CNN, flag(Buffered), "loggers.tensorboard=null")
    assert Path("log-0").read_text() == Path("run/metrics.jsonl").read_text() and not Path("log-1").exists()
    train("plain", *CNN)
    assert_same_run("run", "plain")
    assert Path("plain/tensorboard").exists() and not Path("run/tensorboard").exists()


class Full:
    def __getattr__(self, method):
        if method == "in_background" or method.startswith("_"):
            raise AttributeError(method)

        def note(*arguments):
            with open("calls", "a") as file:
                print(method, *(argument for argument in arguments if isinstance(argument, str)), file=file)

        return note


@pytest.mark.parametrize(
    ("fault", "status", "word"),
    [([], 0, "finished"), (["+model.how=raise"], 1, "failed"), (["+model.how=SIGTERM"], 143, "stopped")],
)
def test_a_logger_is_told_how_the_run_ended(fault, status, word):
    faulty = ["model._target_=tests.toys.Faulty", "trainer.max_steps=100000", *fault] if fault else CNN
    train("run", flag(Full), *faulty, status=status)
    calls = Path("calls").read_text().splitlines()
    assert calls[0] == "start_run" and calls[-2:] == [f"end_run {word}", "close"]
    assert fault or {"log_image train/inputs", "log_image val/confusion", "flush"} <= set(calls)


class Flaky(Buffered):
    def log_metrics(self, metrics, step):
        if step < 4:
            raise ConnectionError("the server is away")
        super().log_metrics(metrics, step)


class Unbuildable:
    def __init__(self):
        raise ConnectionError("the server is away")


class Unstartable(Buffered):
    def start_run(self, run):
        raise ConnectionError("the server is away")


@pytest.mark.usually("Flaky")
@pytest.mark.parametrize("kind", [Flaky, Unbuildable, Unstartable])
def test_a_logger_that_fails_costs_one_warning(kind):
    output = train("run", flag(kind))
    assert output.count("warning: the logger mine failed") == 1 and "the server is away" in output
    assert "Traceback" not in output and summary("run")["step"] == 6
    assert (Path("log-0").exists() and "train/loss" in Path("log-0").read_text()) == (kind is Flaky)


class Blocked:
    in_background = True

    def log_metrics(self, metrics, step):
        threading.Event().wait()


def test_a_background_logger_that_hangs_holds_up_nothing(monkeypatch):
    monkeypatch.setattr(group, "_END_TIMEOUT_S", 0.2)
    assert "the logger mine has not answered" in train("run", flag(Blocked))


def test_an_interrupt_inside_a_logger_is_not_taken_for_its_failure():
    def interrupted(*_):
        raise Stopped(2)

    with pytest.raises(Stopped):
        group.Loggers({"slow": SimpleNamespace(log_metrics=interrupted)}, print).call("log_metrics", {}, 1)


def test_a_logger_that_has_fallen_behind_is_still_closed(monkeypatch):
    monkeypatch.setattr(group, "_MAX_BACKLOG", 0)
    ends = []
    logger = SimpleNamespace(log_metrics=print, end_run=ends.append, in_background=True)
    loggers = group.Loggers({"slow": logger}, print)
    loggers.start(None)
    loggers.close("finished")
    assert ends == ["finished"]


def test_what_is_no_logger_or_lacks_its_package_is_refused():
    assert "no method log_metrics" in refused("train", *TOY, "+loggers.mine._target_=tests.toys.Tokens")
    for name in ("wandb", "mlflow"):
        output = cli("train", *TOY, f"loggers={name}", status=2, before=lambda n=name: sys.modules.update({n: None}))
        assert f"pip install {name}" in output


def wandb_records(path):
    """An offline run's file is a LevelDB log: blocks of 32 KiB, with a header of 7 bytes before each fragment."""
    content, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (left := 32768 - position % 32768) < 7:
            position += left
            continue
        length, kind = struct.unpack_from("<HB", content, position + 4)
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last fragment of one
            yield Record.FromString(pending)
            pending = b""


def wandb_runs(folder):
    """Return each W&B run's start records and rows of history, from all of its files, by the run's id."""
    runs = {}
    for path in sorted(Path(folder).rglob("offline-run-*/*.wandb")):
        records = list(wandb_records(path))
        start = next(record.run for record in records if record.HasField("run"))
        starts, rows = runs.setdefault(start.run_id, ([], []))
        starts.append(start)
        for record in (record for record in records if record.HasField("history")):
            rows.append(
                {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            )
    return runs


def curve(rows, tag):
    return [(row["step"], row[tag]) for row in rows if tag in row]


def mlflow_curve(client, run, tag):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, tag))


@pytest.mark.exhaustive
def test_sweeps_resumes_and_branches_in_wandb_and_mlflow():
    both = [*CNN, "+loggers=wandb", "+loggers=mlflow", f"loggers.mlflow.tracking_uri=sqlite:///{os.getcwd()}/runs.db"]
    output = cli("train", *TOY, *both, "-m", "optimizer.lr=0.01,0.02", "hydra.sweep.dir=lrs")
    first, second = sorted(Path("lrs").glob("lr-*"))
    output += train(first, *both, "resume=auto", "trainer.max_steps=8")
    output += train("moved", *both, f"resume={first}", "trainer.max_steps=10", "engine=ddp")
    output += train("branch", *both, f"resume={second}", "trainer.max_steps=8", "optimizer.lr=0.5")
    assert "warning" not in output, output
    folders = {first.name: "moved", second.name: second, "branch": "branch"}

    in_wandb = {
        min(starts, key=lambda record: record.start_time.seconds).display_name: (starts, rows)
        for starts, rows in wandb_runs(".").values()
    }
    assert in_wandb.keys() == folders.keys() and len(in_wandb[first.name][0]) == 3
    for name, (_, rows) in in_wandb.items():
        for tag in ("train/loss", "val/accuracy"):
            assert sorted(curve(rows, tag)) == logged(folders[name], tag)
    start, rows = in_wandb[second.name][0][0], in_wandb[second.name][1]
    config = {item.key: json.loads(item.value_json) for item in start.config.update}
    assert config["optimizer"]["lr"] == 0.02 and start.run_group == "lrs" and curve(rows, "val/confusion.path")

    client = mlflow.MlflowClient(f"sqlite:///{os.getcwd()}/runs.db")
    runs = client.search_runs([client.get_experiment_by_name("fsdp-harness").experiment_id])
    in_mlflow = {run.info.run_name: run for run in runs}
    assert in_mlflow.keys() == folders.keys() and {run.info.status for run in runs} == {"FINISHED"} and len(runs) == 3
    for name, run in in_mlflow.items():
        for tag in ("train/loss", "val/accuracy"):
            assert mlflow_curve(client, run, tag) == logged(folders[name], tag)
    data = in_mlflow[first.name].data
    assert (data.params["optimizer.lr"], data.tags["resumed.trainer.max_steps"]) == ("0.01", "10")
    assert data.tags["harness.sweep"] == "lrs"
