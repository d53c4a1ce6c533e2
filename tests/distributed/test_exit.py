"""A rank leaves as a Python program does: its exit handlers run, and its files are written out."""

import gzip
import os
import sys
from pathlib import Path

import pytest

from tests.running import TOY, cli, summary, train

USERS_MODULE = """
import atexit, gzip, logging.handlers, os, tempfile, threading, time
from pathlib import Path
from tests import toys

scratch, shared, seen = tempfile.TemporaryDirectory(dir="."), open("shared", "a"), []
shared.write("imported\\n")
atexit.register(lambda: Path(f"seen-{os.environ.get('RANK', 'launcher')}").write_text(str(len(seen))))

def late(name):
    time.sleep(0.3)
    Path(name).touch()

class Model(toys.Faulty):
    def forward(self, tokens):
        if not seen:
            assert os.path.isdir(scratch.name)
            rank = os.environ["RANK"]
            self.files = open(f"plain-{rank}", "w"), gzip.open(f"zipped-{rank}", "wt"), shared
            for file in self.files:
                file.write("ran\\n")
            target = logging.FileHandler(f"logged-{rank}")
            logging.getLogger("mine").addHandler(logging.handlers.MemoryHandler(99, target=target))
            logging.getLogger("mine").warning("ran")
            self.thread = threading.Thread(target=late, args=(f"thread-{rank}",))
            self.thread.start()
        seen.append(1)
        return super().forward(tokens)

class Lingering(toys.Lm):
    def __init__(self):
        super().__init__()
        atexit.register(time.sleep, 1000)
"""


@pytest.fixture(autouse=True)
def users_module(monkeypatch):
    Path("mine.py").write_text(USERS_MODULE)
    monkeypatch.setattr(sys, "path", [os.getcwd(), *sys.path])


@pytest.mark.parametrize(("at", "status"), [(99, 0), (3, 1)], ids=["finished", "another-rank-failed"])
def test_handlers_run_and_files_are_flushed_on_every_rank(at, status):
    train("run", "model._target_=mine.Model", "+model.how=raise", f"+model.at={at}", "loader.workers=1", status=status)
    for rank in range(2):
        assert int(Path(f"seen-{rank}").read_text()) >= 3
        assert Path(f"plain-{rank}").read_text() == Path(f"logged-{rank}").read_text() == "ran\n"
        assert gzip.decompress(Path(f"zipped-{rank}").read_bytes()) == b"ran\n"
        assert status or Path(f"thread-{rank}").exists()
    assert Path("shared").read_text() == "imported\nran\nran\n"


def test_what_the_launcher_made_outlives_the_first_job_of_a_sweep():
    cli("train", *TOY, "model._target_=mine.Model", "+model.how=raise", "+model.at=99", "-m", "seed=0,1")


@pytest.mark.exhaustive
def test_a_handler_that_never_ends_is_cut_short():
    output = train("run", "model._target_=mine.Lingering", "launch.timeout_s=2", "trainer.max_steps=1")
    assert "an exit handler does not end" in output and summary("run")["status"] == "finished"
