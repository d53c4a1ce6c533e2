"""`harness report`: the runs of a sweep, ranked. Does not import torch."""

import json
import statistics
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from harness.config.parse import flatten, matches
from harness.errors import Refusal
from harness.files import write_json
from harness.reporting import summary
from harness.reporting.tables import as_text, number, write_csv

CONFIG = Path(".hydra", "config.yaml")
JOB = Path(".hydra", "job.json")  # what the command layer knows of the job: its config's id and the swept settings
OPERATIONAL = [
    "resume",
    "trust",
    "launch.jobs",
    "launch.timeout_s",
    "launch.max_restarts",
    "loggers",
    "checkpoint.mirror",
    "data.allow_change",
]  # no part of what a job is


@dataclass
class Run:
    """One run of a sweep, with its summary and the settings that vary."""

    folder: Path
    summary: dict[str, Any]
    settings: dict[str, Any]

    @property
    def best(self) -> dict[str, Any]:
        """The monitored metric, with its best value and step."""
        return self.summary.get("best") or {}

    @property
    def rank_key(self) -> tuple[bool, float]:
        """Sorts better runs first, and failed ones last."""
        value = self.best.get("value")
        score = float("inf") if value is None else -value if self.best["mode"] == "max" else value
        return self.summary["status"] == "failed", score


def read_job(run: Path) -> dict[str, Any]:
    """A run's identity and swept settings. Empty if they were not recorded."""
    try:
        return json.loads((run / JOB).read_bytes())
    except (OSError, ValueError):
        return {}


def config_of(run: Path) -> Any:
    """The config that the run's last command composed, with its references unresolved. Empty if none was recorded."""
    return OmegaConf.to_container(OmegaConf.load(run / CONFIG)) if (run / CONFIG).exists() else {}


def find_runs(folder: Path) -> list[Path]:
    """The folders below this one that have a summary."""
    if not folder.is_dir():
        raise Refusal(f"there is no folder {folder}.", "Name a sweep's folder, such as multirun/DATE/TIME.")
    return sorted(path.parent for path in folder.rglob(summary.NAME) if summary.read(path.parent))


def rank(folders: list[Path]) -> list[Run]:
    """Best first, each with only the settings that vary."""
    runs = []
    for folder in folders:
        config: Any = OmegaConf.to_container(OmegaConf.load(folder / CONFIG)) if (folder / CONFIG).exists() else {}
        settings = {key: value for key, value in flatten(config).items() if not matches(key, OPERATIONAL)}
        runs.append(Run(folder, summary.read(folder), settings))
    swept = [read_job(run.folder).get("swept", {}) for run in runs]
    groups = {key for own in swept for key in own if "." not in key and key != "seed"}
    # A swept group stands for the keys that it sets, unless they also vary under one choice of it.
    values = defaultdict(set)
    for run, own in zip(runs, swept, strict=True):
        for key, value in run.settings.items():
            values[key, repr(own.get(key.split(".")[0]))].add(repr(value))
    own_right = {key for (key, _), found in values.items() if len(found) > 1 or key.split(".")[0] not in groups}
    for run, own in zip(runs, swept, strict=True):
        run.settings = own | {key: value for key, value in run.settings.items() if key in own_right or key in own}
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    varying = [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]
    for run in runs:
        run.settings = {key: run.settings.get(key) for key in varying}
    return sorted(runs, key=lambda run: run.rank_key)


def records(runs: list[Run]) -> list[dict[str, Any]]:
    """One row for each run, as the CSV and JSON files have them."""
    return [
        {
            "rank": place,
            **run.settings,
            "metric": run.best.get("metric"),
            "best": run.best.get("value"),
            "last": run.summary.get("metrics", {}).get(run.best.get("metric")),
            "step": run.summary.get("step"),
            "samples/s": run.summary.get("perf", {}).get("perf/samples_per_s"),
            "peak MiB": run.summary.get("perf", {}).get("perf/peak_memory_mib"),
            "status": run.summary["status"],
            "error": run.summary.get("error"),
            "folder": str(run.folder),
        }
        for place, run in enumerate(runs, start=1)
    ]


def over_seeds(runs: list[Run]) -> list[dict[str, Any]]:
    """The mean and standard deviation of the best value, for each setting of everything but the seed."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if "seed" in run.settings and run.summary["status"] == "finished" and run.best.get("value") is not None:
            groups.setdefault(repr(run.settings | {"seed": None}), []).append(run)
    rows = []
    for group in sorted(groups.values(), key=lambda group: statistics.fmean(run.rank_key[1] for run in group)):
        values = [run.best["value"] for run in group]
        spread = statistics.stdev(values) if len(values) > 1 else None
        settings = {key: value for key, value in group[0].settings.items() if key != "seed"}
        rows.append(settings | {"seeds": len(values), "mean": statistics.fmean(values), "std": spread})
    return rows


def as_report(runs: list[Run]) -> str:
    """The ranked table, the means over seeds, each failure's cause, and each first step that differed."""
    rows, metrics = records(runs), sorted({run.best["metric"] for run in runs if run.best})
    shown = [key for key in rows[0] if key not in ("error", "folder") and (key != "metric" or len(metrics) > 1)]
    parts = [f"Ranked by the best {' or '.join(metrics) or 'metric'}:\n" + _table(rows, shown)]
    if seeds := over_seeds(runs):
        parts.append("Over seeds:\n" + _table(seeds, list(seeds[0])))
    failures = [
        f"#{place} failed ({run.folder}):\n" + textwrap.indent(run.summary.get("cause") or run.summary["error"], "  ")
        for place, run in enumerate(runs, start=1)
        if run.summary.get("error")
    ]
    checks = {place: run.summary.get("first_step_check", {}) for place, run in enumerate(runs, start=1)}
    warnings = [f"#{place} warning: {it['message']}" for place, it in checks.items() if it.get("status") == "differs"]
    return "\n\n".join([*parts, *failures, *warnings])


def write(runs: list[Run], path: Path, as_json: bool) -> None:
    """Write the ranking as CSV or JSON."""
    rows = records(runs)
    if as_json:
        write_json(path, {"runs": rows, "over_seeds": over_seeds(runs)})
    else:
        cells = ([it if isinstance(it, int | float | None) else str(it) for it in row.values()] for row in rows)
        write_csv(path, list(rows[0]), cells)


def _table(rows: list[dict[str, Any]], columns: list[str]) -> str:
    return as_text(columns, [[number(row[column])[:60] for column in columns] for row in rows])
