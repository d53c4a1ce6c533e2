"""Two hosts, as network namespaces joined by one link. Run as root with: pytest -m hosts"""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.checkpoint.test_resume import assert_same_run
from tests.running import ROOT, TOY, summary, train, until

pytestmark = pytest.mark.hosts
HOSTS = [f"harness-{os.getpid()}-{index}" for index in range(2)]


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


@pytest.fixture(autouse=True)
def network():
    for host in HOSTS:
        ip(f"netns add {host}")
    ip(f"link add wire netns {HOSTS[0]} type veth peer name wire netns {HOSTS[1]}")
    for index, host in enumerate(HOSTS):
        for command in (f"address add 10.231.0.{index + 1}/24 dev wire", "link set wire up", "link set lo up"):
            ip(f"-n {host} {command}")
    yield
    for host in HOSTS:
        ip(f"netns delete {host}")


def start(*overrides, prefix=((), ())):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=10.231.0.1"]
    job = [ROOT / "train.py", *TOY, "hydra.run.dir=run", *overrides]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return [
        subprocess.Popen(
            ["ip", "netns", "exec", host, *prefix[rank], *torchrun, f"--node-rank={rank}", *job],
            env=environment,
            **options,
        )
        for rank, host in enumerate(HOSTS)
    ]


def test_two_hosts_match_one_machine():
    for host in start():
        output = host.communicate(timeout=200)[0]
        assert host.returncode == 0, output
    train("alone")
    assert_same_run("run", "alone")


def test_a_cut_link_ends_the_job_on_both_hosts():
    hosts = start("trainer.max_steps=1000000", "trainer.val_every=1000000", "launch.timeout_s=5")
    until(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size)
    ip(f"-n {HOSTS[1]} link set wire down")
    cut = time.monotonic()
    outputs = [host.communicate(timeout=200)[0] for host in hosts]
    print(f"both ended {time.monotonic() - cut:.1f} s after the cut", *(output[-900:] for output in outputs), sep="\n")
    assert all(host.returncode for host in hosts) and summary("run")["status"] == "failed"
    assert "rank 1 on" in outputs[0]
    assert all("network link is down" in "".join(output.splitlines()[-10:]) for output in outputs)


def test_a_folder_that_is_not_shared_is_refused_at_the_start():
    Path("run").mkdir()
    private = ["sh", "-c", 'mount -t tmpfs none run && exec "$@"', "sh"]
    for host in start(prefix=((), private)):
        assert "is not shared: rank 1" in host.communicate(timeout=200)[0] and host.returncode
