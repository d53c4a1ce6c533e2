"""Run the CUDA tests and the GPU benchmark, and write a report: python -m benchmarks.gpu [PART ...]

Each part ends within 9 minutes, and adds its section to the report. With no names, all parts run, most important first.
This file imports only the standard library and psutil, as the harness's own dependencies may still be in wheels/.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
LIMIT_S, GRACE_S = 500, 10
TESTS = ["pytest", "-v", "-m", "cuda", "--tb=short", "-rfE", "-p", "no:cacheprovider"]
BENCHMARK = ["benchmarks.gpu.step_time"]
DESCRIBE_MACHINE = """
import platform, torch
cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
assert cards, "torch finds no GPU"
print(f"{len(cards)} x {cards[0]}, torch {torch.__version__}, Python {platform.python_version()}")
"""


class Part(NamedTuple):
    subject: str
    module_and_arguments: list[str]


def cases(group: str) -> list[str]:
    return [*TESTS, "tests/cuda/test_training.py", "-k", f"test_case and ([1-{group}- or [2-{group}-)"]


PARTS = {
    "usual": Part("Every engine, precision and feature once", [*TESTS, "tests/cuda/test_training.py", "-k", "usual"]),
    "gpt_1b": Part("The 1B GPT beside a hand-written loop", [*BENCHMARK, "gpt_1b"]),
    "commands": Part("Training, stopping, resuming and evaluating by command", [*TESTS, "tests/cuda/test_commands.py"]),
    "models": Part("Other models beside hand-written loops", [*BENCHMARK, "gpt2_124m", "resnet50", "gpt_1b_lora"]),
    "native": Part("The native schedule with every option", cases("native")),
    "features": Part("Optimizers, tasks and LoRA", cases("features")),
    "on_demand": Part("The on-demand schedule with every option", cases("on_demand")),
    "parallel": Part(
        "Tensor, context and expert parallelism, float8, NF4 and offloaded activations", cases("parallel")
    ),
    "low_precision": Part("float8 and NF4 beside hand-written loops", [*BENCHMARK, "gpt_1b_float8", "gpt_1b_nf4"]),
    "habits": Part(
        "Unusual models, and meshes of four GPUs",
        [*TESTS, "tests/cuda/test_habits.py", "tests/cuda/test_training.py", "-k", "test_habits or no_race"],
    ),
}


def install_missing_wheels() -> Path:
    """Install the packages of wheels/ that this Python lacks into a folder of their own, and return that folder."""
    folder = ROOT / "build" / f"gpu-packages-{sys.implementation.cache_tag}"
    present = {_normalized(it.name) for it in metadata.distributions(path=[*sys.path, str(folder)])}
    if missing := [it for it in ROOT.glob("wheels/*.whl") if _normalized(it.name.partition("-")[0]) not in present]:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", str(folder)]
        subprocess.run([*pip, *missing], check=True)
    return folder


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def run_part(arguments: list[str], environment: dict[str, str], log: Path) -> str:
    """Run a module with its output in the log, and return the verdict."""
    with log.open("w") as output:
        process = psutil.Popen(
            [sys.executable, "-m", *arguments], cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        return "passed" if process.wait(LIMIT_S) == 0 else "FAILED"
    except psutil.TimeoutExpired:
        return "CUT SHORT"
    finally:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGINT)  # pytest then sums up the tests that it has run
            for survivor in psutil.wait_procs(family, GRACE_S)[1]:
                survivor.kill()


def findings(output: str) -> list[str]:
    """The lines of a part's output that belong in the report: the benchmark's table, or pytest's summary."""
    table = re.findall(r"^\| .* \|$", output, re.MULTILINE)
    failures = re.findall(r"^(?:FAILED|ERROR) .*", output, re.MULTILINE)
    totals = re.findall(r"^=+ (\d+ \w+.* in \d.*?) =+$", output, re.MULTILINE)
    return table or [f"- {line}" for line in (*totals, *failures)] or [f"    {it}" for it in output.splitlines()[-9:]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=ROOT / "outputs" / "gpu", help="where report.md and log.txt go")
    parser.add_argument("--small", action="store_true", help="give the benchmark tiny models, as for a rehearsal")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(PARTS)}")
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(install_missing_wheels())])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "REAL_GPUS_ONLY": "1"}
    described = subprocess.run([sys.executable, "-c", DESCRIBE_MACHINE], capture_output=True, text=True)
    if described.returncode:
        sys.exit(f"{described.stderr.splitlines()[-1]}. docs/testing.md says how to rehearse on simulated GPUs.")
    machine = described.stdout.strip() + ". SIMULATED, so no figure is a measurement" * ("SIMULATOR_GPUS" in os.environ)
    options.out.mkdir(parents=True, exist_ok=True)
    verdicts = []
    for name in options.parts or PARTS:
        (subject, arguments), log, started = PARTS[name], options.out / "running.txt", time.monotonic()
        print(f"Running {name}; its output is in {log}", flush=True)
        verdicts.append(
            run_part(arguments + ["--small"] * (options.small and arguments[:1] == BENCHMARK), environment, log)
        )
        heading = f"## {name}: {verdicts[-1]} in {time.monotonic() - started:.0f} s"
        output = log.read_text(errors="replace")
        section = "\n".join([heading, "", f"{subject}. On {machine}.", "", *findings(output), "", ""])
        for file, text in (("report.md", section), ("log.txt", f"{heading}\n{output}\n")):
            with (options.out / file).open("a") as opened:
                opened.write(text)
        log.unlink()
        print(section, end="", flush=True)
    return int(set(verdicts) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
