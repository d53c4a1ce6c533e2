"""Step time of the harness and its rivals on CPU ranks, in one table: python -m benchmarks.speed [WORKLOAD ...]

All contenders of a workload take turns at short rounds, so that the machine's drift falls on them alike. A comparison
gets rounds until its 95% interval reaches no more than 3% to either side.
"""

import argparse
import importlib
import importlib.util
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

from benchmarks import ratios, rivals
from benchmarks.running import ENGINES, start_command, start_ranks, table, workload_flags
from benchmarks.turns import Job, after_the_harness_updates
from benchmarks.workloads import LR, WORKLOADS
from harness.cli import jobs
from harness.config.schema import TrainerConfig

TINY, FEWEST_ROUNDS, REACH, ENDLESS = "six_tiny_blocks", 20, 0.03, 10**8
NATIVE = ("fsdp2", "ddp")
RIVALS: dict[str, Callable[..., list[float]]] = {
    "hand-written": rivals.hand_written,
    "Lightning": rivals.with_lightning,
    "accelerate": rivals.with_accelerate,
}
SAME_COLLECTIVES = "hand-written with our collectives"
RIVALS[SAME_COLLECTIVES] = partial(rivals.hand_written, our_collectives=True)


class Contender(NamedTuple):
    engine: str
    loop: str = "harness"
    ranks: int = 2
    precision: str = "fp32"
    log_every: int = 1
    sharding: str = "full"
    schedule: str = "auto"  # which is native on fsdp2 and ddp, as all the workloads are standard models

    def __str__(self) -> str:
        options = (it for it in (self.precision, self.sharding, self.schedule) if it not in ("fp32", "full", "auto"))
        return ", ".join([self.loop, self.engine, *options])

    def job(self, workload: str, folder: str) -> Job:
        work = WORKLOADS[workload]
        if self.loop != "harness":
            return Job(
                partial(start_ranks, self.ranks, partial(RIVALS[self.loop], work, ENDLESS, self.engine)), self.ranks
            )
        # The whole product, as train.py runs it: watchdog, guards, metrics.jsonl and TensorBoard.
        flags = workload_flags(workload, work.task, self.ranks * work.batch) + ENGINES.get(self.engine, ["engine=auto"])
        flags += [f"{key}={ENDLESS}" for key in ("trainer.max_steps", "trainer.val_every", "checkpoint.every")]
        flags += [f"trainer.log_every={self.log_every}", f"optimizer.lr={LR}", f"precision={self.precision}"]
        flags += [f"launch.nproc={self.ranks}", "launch.device=cpu", "launch.threads=1", "launch.timeout_s=36000"]
        flags += ["checkpoint.every_minutes=null", "loader.workers=0", f"hydra.run.dir={tempfile.mkdtemp(dir=folder)}"]
        flags += [f"engine.sharding={self.sharding}", f"engine.schedule={self.schedule}"]
        return Job(lambda: [start_command(flags)], self.ranks, after_the_harness_updates, self.log_every)


Pair = tuple[Contender, Contender]


def comparisons(workload: str) -> list[Pair]:
    """Lightning refuses FSDP1 on CPU, and accelerate falls back from either FSDP to DDP."""
    if workload == TINY:
        usual = partial(Contender, log_every=TrainerConfig().log_every)
        pairs = [(usual(it, ranks=count), Contender(it, SAME_COLLECTIVES, count)) for it in NATIVE for count in (1, 2)]
        pairs += [(usual(it, schedule="on_demand"), Contender(it, SAME_COLLECTIVES)) for it in NATIVE]
        pairs += [(usual("auto", ranks=1), Contender("unwrapped", "hand-written", 1))]
        return [*pairs, (Contender("ddp", ranks=1), Contender("ddp", SAME_COLLECTIVES, 1))]
    flat = Contender("fsdp1-flat")
    pairs = [(Contender(engine), Contender(engine, SAME_COLLECTIVES)) for engine in NATIVE]
    pairs += [(Contender("fsdp2", schedule="on_demand"), Contender("fsdp2", SAME_COLLECTIVES))]
    pairs += [(Contender(engine), Contender(engine, "hand-written")) for engine in ENGINES]
    for engine, loop in (("ddp", "Lightning"), ("ddp", "accelerate"), ("fsdp2", "Lightning")):
        if importlib.util.find_spec(loop.lower()):
            importlib.import_module(loop.lower())  # once, before the ranks are forked
            pairs.append((Contender(engine), Contender(engine, loop)))
        else:
            print(f"{loop} is left out: install the rivals extra", file=sys.stderr)
    pairs += [(Contender(engine), Contender("ddp")) for engine in ("fsdp1-flat", "fairscale-flat", "fsdp2")]
    pairs += [
        (flat._replace(sharding="grad_op"), Contender("ddp")),
        (Contender("fairscale"), Contender("fairscale-flat")),
    ]
    return pairs + [(flat._replace(precision=it), flat) for it in ("bf16", "fp16")]


def measure(workload: str, pairs: list[Pair], most_rounds: int) -> list[list[object]]:
    found: dict[Pair, list[float]] = {pair: [] for pair in pairs}
    times: dict[Contender, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        contenders = sorted({it for pair in pairs for it in pair})  # rivals on one engine come next to each other
        running = {it: stack.enter_context(closing(it.job(workload, folder))) for it in contenders}
        for number in range(most_rounds):
            unsettled = [pair for pair in pairs if number < FEWEST_ROUNDS or ratios.reach(found[pair]) > REACH]
            for contender in (it for it in contenders[:: -1 if number % 2 else 1] if any(it in p for p in unsettled)):
                times[contender].append(running[contender].seconds_a_step())
            for ours, theirs in unsettled:
                found[ours, theirs].append(times[ours][-1] / times[theirs][-1])
    rows: list[list[object]] = []
    for (ours, theirs), own in found.items():
        name = f"{ours}" + (", logging every step" if workload == TINY and ours.log_every == 1 else "")
        milliseconds = f"{statistics.median(times[ours]) * 1000:.3g}"
        rows.append([workload, ours.ranks, name, theirs, milliseconds, ratios.median_with_interval(own), len(own)])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[TINY, "transformer", "resnet18"])
    parser.add_argument("--rounds", type=int, default=200, help="the most that a comparison gets")
    parser.add_argument("--only", nargs="*", default=[], help="the engines to compare; by default all")
    options = parser.parse_args()
    jobs.preload()
    importlib.import_module("fairscale.nn")
    header = ["Workload", "Ranks", "This", "Against", "ms", "Ratio of step times", "Rounds"]
    print(table(header, []), end="", flush=True)
    for name in options.workloads:
        wanted = [it for it in comparisons(name) if not options.only or {it[0].engine, it[1].engine} <= {*options.only}]
        print(*table(header, measure(name, wanted, options.rounds)).splitlines()[2:], sep="\n", flush=True)
