"""Running the commands and the API on real ranks, and reading what they leave."""

import json
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from harness import api
from harness.cli import main
from harness.config.schema import LaunchConfig

ROOT = Path(__file__).parent.parent
TOY = ["--config-dir", str(ROOT / "tests" / "conf"), "+experiment=toy"]
# On the on-demand schedule, which `auto` takes for the tests' own models.
ON_DEMAND = {
    "fairscale-flat": {"name": "fairscale", "flatten_parameters": True},
    "fairscale": {"name": "fairscale", "flatten_parameters": False},
    "fsdp1-flat": {"name": "fsdp1", "flatten_parameters": True},
    "fsdp1": {"name": "fsdp1", "flatten_parameters": False},
    "fsdp2": {"name": "fsdp2"},
    "ddp": {"name": "ddp"},
}
NATIVE = {f"{name}-native": {"name": name, "schedule": "native"} for name in ("fsdp2", "ddp")}
ENGINES = ON_DEMAND | NATIVE
SHARDED = [name for name, engine in ENGINES.items() if engine["name"] != "ddp"]


def engine_flags(name):
    return [f"engine{'' if key == 'name' else '.' + key}={value}" for key, value in ENGINES[name].items()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def on_ranks(nproc, function, *args, **options):
    """`harness.launch`, but with forked ranks."""
    config = LaunchConfig(nproc=nproc, threads=1, **{"timeout_s": 60} | options)
    return api.launch_ranks(partial(function, *args), config, None, may_fork=True)


class Command:
    """A `harness` command in a process of its own."""

    def __init__(self, *arguments, before=None):
        with tempfile.NamedTemporaryFile(dir=".", suffix=".out", delete=False) as log:
            self._log = Path(log.name)
        self._process = multiprocessing.get_context("fork").Process(target=self._main, args=(arguments, before))
        self._process.start()
        self.pid = self._process.pid

    def _main(self, arguments, before):
        log = os.open(self._log, os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.setsid()
        torch.set_num_threads(1)  # it renews the thread pool, which a fork leaves unusable
        sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
        if before:
            before()
        os._exit(main.run([str(argument) for argument in arguments]))

    @property
    def output(self):
        return self._log.read_text()

    def finish(self):
        self._process.join(300)
        self._process.kill()
        return self._process.exitcode

    def wait(self, status=0):
        assert self.finish() == status, self.output
        return self.output


def cli(*arguments, status=0, before=None):
    return Command(*arguments, before=before).wait(status)


def start(folder, *overrides, before=None):
    return Command("train", *TOY, f"hydra.run.dir={folder}", *overrides, before=before)


def train(folder, *overrides, status=0, before=None):
    return start(folder, *overrides, before=before).wait(status)


def resume(folder, *overrides):
    """Goes on with a run in its own folder."""
    return cli("train", f"resume={folder}", f"hydra.run.dir={folder}", *overrides)


def refused(*arguments):
    """The output of a command that must end with one short error and status 2."""
    output = cli(*arguments, status=2)
    assert output.count("error:") == 1 and "Traceback" not in output, output
    return output


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def logged(folder, tag):
    """(step, value) pairs from metrics.jsonl."""
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row[tag]) for row in rows if tag in row]


def steps_saved(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*"))


def latest(folder):
    return Path(folder, "checkpoints", f"step-{steps_saved(folder)[-1]:08d}")


def stored(path):
    """A checkpoint's tensors as torch's own DCP reader sees them: {"model": {...}, "optimizer": {...}, ...}."""
    path = path if Path(path, dcp.filesystem._metadata_fn).exists() else latest(path)
    with tempfile.NamedTemporaryFile(dir=".") as file:
        dcp_to_torch_save(path, file.name)
        content = torch.load(file.name)
    content["optimizer"] = {
        key: it for key, it in content["optimizer"].items() if not key.startswith(("param_groups", "common"))
    }
    return content


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)
