"""checkpoint.mirror, against an S3 server on loopback and against a folder."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
import uuid
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import s3fs  # noqa: F401  # once, and not in every job
import torch
from safetensors.torch import load_file

from harness import Refusal, credentials
from harness.checkpoint.format import manifest
from harness.checkpoint.remote import mirror_startup
from harness.checkpoint.remote.mirror import Mirror
from harness.checkpoint.remote.uploader import Uploader
from tests.running import ROOT, TOY, cli, free_port, logged, refused, start, steps_saved, stored, summary, train, until

KEY, SECRET = "AKIAPLANTEDKEY000001", "planted/Secret+0123456789"
OFTEN = ["checkpoint.every=2", "trainer.val_every=2", "resume=auto"]
QUICK = ["launch.nproc=1", "engine=ddp", "trainer.check_first_step=false"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    process = subprocess.Popen([sys.executable, "-m", "tests.checkpoint.s3_server", str(port), folder], cwd=ROOT)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    until(listens)
    yield folder, f"http://127.0.0.1:{port}"
    process.kill()
    process.wait()


@pytest.fixture
def s3(server, monkeypatch):
    (folder, endpoint), bucket = server, uuid.uuid4().hex
    settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "ENDPOINT_URL": endpoint, "MAX_ATTEMPTS": "1"}
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("fail", "hold", "requests"):
        (folder / name).unlink(missing_ok=True)
    ask = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    ask(urllib.request.Request(f"{endpoint}/{bucket}", method="PUT")).close()

    def keys():
        with ask(f"{endpoint}/{bucket}?list-type=2") as answer:
            return re.findall(r"<Key>(.*?)</Key>", answer.read().decode())

    def whole():
        return sorted(int(match[1]) for key in keys() if (match := re.search(r"/step-(\d+)/manifest.json", key)))

    return SimpleNamespace(url=f"s3://{bucket}/run", folder=folder, names=keys, whole=whole)


def assert_same(actual, expected):
    for part in ("model", "optimizer"):
        torch.testing.assert_close(stored(actual)[part], stored(expected)[part], rtol=0, atol=0)


def assert_nowhere(text, *outputs):
    files = [path for path in Path().rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
    assert files == [] and not any(text in output for output in outputs)


class WaitsForTheMirror:
    """Holds the run at a step until the test lets it go on."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, stats):
        if stats.step == self.step:
            until(Path("go").exists)


def waiting_at(step):
    return [f"+callbacks.wait._target_={__name__}.WaitsForTheMirror", f"+callbacks.wait.step={step}"]


def test_a_job_killed_in_an_upload_goes_on_from_the_mirror_alone(s3):
    train("straight", *OFTEN)
    (s3.folder / "hold").write_text("PUT .*step-00000004/index")
    job = start("run", *OFTEN, f"checkpoint.mirror={s3.url}", "checkpoint.keep=1", *waiting_at(3))
    until(lambda: s3.whole() == [2])
    Path("go").touch()
    until(lambda: "step-00000004/index" in (s3.folder / "requests").read_text() or 6 in s3.whole())
    for process in [launcher := psutil.Process(job.pid), *launcher.children(recursive=True)]:
        process.kill()
    job.wait(-signal.SIGKILL)
    (s3.folder / "hold").unlink()
    assert s3.whole() == [2] and any("step-00000004/__0_0" in key for key in s3.names())
    shutil.rmtree("run")
    shutil.rmtree("cache", ignore_errors=True)

    output = train("run", *OFTEN, f"checkpoint.mirror={s3.url}", "checkpoint.keep=1")
    assert "resumed at step 2" in output and summary("run")["mirror"] == {"url": s3.url, "step": 6}
    assert_same("run", "straight")
    assert logged("run", "train/loss") == logged("straight", "train/loss")
    assert s3.whole() == steps_saved("run")
    assert len({key.split("/")[2] for key in s3.names() if "/checkpoints/" in key}) == len(s3.whole())
    puts = [line for line in (s3.folder / "requests").read_text().splitlines() if re.match("PUT .*step-00000006", line)]
    assert puts[-1].endswith("manifest.json") and len(puts) == len(os.listdir("run/checkpoints/step-00000006"))

    best, expected = summary("run")["best"], stored("run")["model"]
    shutil.rmtree("run")
    cli("eval", f"checkpoint={s3.url}", "which=best", "hydra.run.dir=eval")
    assert summary("eval")["metrics"]["val/loss"] == best["value"]
    cli("export", s3.url, "model.safetensors")
    torch.testing.assert_close(load_file("model.safetensors"), expected, rtol=0, atol=0)
    train("tuned", f"init.weights={s3.url}", "optimizer.lr=0", "trainer.max_steps=1", "trainer.check_first_step=false")
    torch.testing.assert_close(stored("tuned")["model"], expected, rtol=0, atol=0)
    assert_nowhere(SECRET)


def test_a_failing_upload_is_retried_and_reported_and_costs_nothing(s3):
    settings = [
        *OFTEN,
        *QUICK,
        f"checkpoint.mirror={s3.url}",
        "checkpoint.keep=1",
        "+extra.key=${oc.env:AWS_SECRET_ACCESS_KEY}",
    ]
    (s3.folder / "fail").write_text("PUT .*step-00000002")
    job = start("run", *settings, "trainer.max_steps=3", *waiting_at(3))
    until(lambda: "will be tried again" in job.output)
    (s3.folder / "fail").write_text("PUT .*step-00000003")
    until(lambda: "up to date again" in job.output)
    Path("go").touch()
    output = job.wait(1)
    assert "NOT up to date" in output and "no luck for ***" in summary("run")["mirror"]["error"]
    assert s3.whole() == [2] and 3 in steps_saved("run")

    (s3.folder / "fail").write_text("GET")
    assert "cannot use s3://" in refused("train", *TOY, *settings, "hydra.run.dir=fresh")
    (s3.folder / "fail").unlink()
    train("run", *settings, "trainer.max_steps=3")
    assert s3.whole() == steps_saved("run")
    assert_nowhere(SECRET, output)
    assert_nowhere(KEY, output)


def test_a_mirror_that_cannot_be_used_is_refused_at_the_start(s3):
    assert "bucket does not exist" in refused("train", *TOY, *QUICK, "checkpoint.mirror=s3://mistyped/a", "resume=auto")
    output = refused("train", *TOY, "-m", "checkpoint.mirror=s3://me:hunter2/x@bucket/a")
    assert "credentials in its URL" in output
    assert_nowhere("hunter2", output)
    assert "no whole checkpoint" in refused("eval", f"checkpoint={s3.url}")


@pytest.mark.exhaustive
def test_another_runs_mirror_is_refused_and_a_damaged_checkpoint_is_passed_over():
    settings = [*QUICK, "checkpoint.every=2", "checkpoint.keep=3", "checkpoint.mirror=mirror"]
    train("first", *settings)
    assert "another run's checkpoints" in refused("train", *TOY, *settings, "hydra.run.dir=second")
    damaged = Path("mirror/checkpoints/step-00000006/__0_0.distcp")
    damaged.write_bytes(damaged.read_bytes()[::-1])
    output = train("second", *settings, "resume=auto")
    assert "mirror/checkpoints/step-00000006/__0_0.distcp does not match" in output and "resumed at step 4" in output
    assert_same("second", "first")
    train("third", *QUICK, f"resume=file://{Path.cwd()}/mirror", "trainer.max_steps=7")
    assert [step for step, _ in logged("third", "train/loss")] == [1, 2, 3, 4, 5, 6, 7]

    train("second", *settings, "resume=second/checkpoints/step-00000004", "trainer.max_steps=5")
    names = sorted(re.sub(r"-\d{10}", "", name) for name in os.listdir("mirror/checkpoints"))
    assert names[:3] == ["step-00000002", "step-00000004", "step-00000005"]
    assert set(names[3:]) == {"superseded-step-00000006"}


def test_each_job_of_a_sweep_has_its_own_folder_there():
    sweep = ["-m", "seed=0,1", "hydra.sweep.dir=all", "hydra.sweep.subdir=${seed}/same", "hydra.job.chdir=true"]
    cli("train", *TOY, *QUICK, *sweep, "trainer.max_steps=1", "checkpoint.mirror=mirror", "resume=auto")
    assert [steps_saved(folder) for folder in Path("mirror").iterdir()] == [[1], [1]]


def copy_of_the_fixture(name, run_id):
    checkpoint = Path(name, "checkpoints", "step-00000002")
    shutil.copytree(Path(__file__).with_name("format-2") / "checkpoints" / checkpoint.name, checkpoint)
    (checkpoint / manifest.NAME).write_bytes(manifest.encode(manifest.read(checkpoint) | {"run_id": run_id}))
    return manifest.read(checkpoint)


def test_what_is_not_the_runs_own_is_never_removed():
    Path("theirs/checkpoints/step-00001000").mkdir(parents=True)
    with pytest.raises(Refusal, match="step-00001000 is not the harness's"):
        mirror_startup.check_and_mark(Mirror("theirs", Path("a"), print), None, None)
    for url, cause in (("s3:/bucket/a", "two slashes"), ("a/inside", "own folder")):
        with pytest.raises(Refusal, match=cause):
            Mirror(url, Path("a"), print)

    first, second = (Mirror("mirror", Path(name), print) for name in "ab")
    for mirror in (first, second):
        mirror_startup.check_and_mark(mirror, None, None)
    for name in "ab":
        copy_of_the_fixture(name, name)
    outcomes = [Uploader(mirror, 1).finish() for mirror in (first, second)]
    assert outcomes[0] == {"url": "mirror", "step": 2} and "another run's" in outcomes[1]["error"]
    assert manifest.verify(Path("mirror/checkpoints/step-00000002"))["run_id"] == "a"

    Path("mirror/checkpoints/step-00000002/.metadata").unlink()
    with pytest.raises(Refusal, match="is damaged.*To start afresh"):
        mirror_startup.download_newer(Mirror("mirror", Path("fresh"), print))


def test_a_step_that_is_saved_again_replaces_its_copy():
    uploader = Uploader(Mirror("mirror", Path("a"), print), 1)
    for run_id in ("first", "again"):
        shutil.rmtree("a", ignore_errors=True)
        content = copy_of_the_fixture("a", run_id)
        uploader.request_upload()
        uploader.finish()
    assert os.listdir("mirror/checkpoints") == ["step-00000002"]
    assert manifest.verify(Path("mirror/checkpoints/step-00000002")) == content


def test_a_secret_inside_a_setting_is_stored_as_a_reference(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-planted1")
    assert credentials.redact_values(["a=Bearer sk-planted1,b"]) == ["a=Bearer ${oc.env:MY_API_KEY},b"]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://token@host/a ftp://u:p@ss@host", "https://***@host/a ftp://***@host"),
        ("https://me:p/w@host/a.pt", "https://***@host/a.pt"),
        ("https://host/a.pt?v=1&X-Amz-Signature=abc&token=d", "https://host/a.pt?v=1&X-Amz-Signature=***&token=***"),
        ("https://host:8080/a@b abfs://box@account/a", "https://host:8080/a@b abfs://box@account/a"),
    ],
)
def test_credentials_in_urls_are_hidden(text, shown):
    assert credentials.redact_text(text) == shown and credentials.redact_values({"a": [text]}) == {"a": [shown]}
