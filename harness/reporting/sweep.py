"""Ranks the runs of a sweep by their best monitored value, for `harness report` and the end of a multirun.

Everything is read from the runs' folders. The launcher uses this module, so it must not import torch.
"""

import json
import math
import statistics
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from harness.config.parse import flatten, matches
from harness.errors import Refusal
from harness.files import write_json
from harness.reporting import summary
from harness.reporting.tables import format_number, format_table, write_csv

CONFIG = Path(".hydra", "config.yaml")
# This file has the job's "identity", which is a hash of its config, and its "swept" settings. If a sweep has forked the
# job from another run's checkpoint, the file names that checkpoint as the "parent". If the config reads environment
# variables, "environment" is a hash of their values.
JOB = Path(".hydra", "job.json")
# These settings say how a job is run, and not what it computes. Unless the sweep varies them, they are left out of the
# job's identity and out of reports.
OPERATIONAL_KEYS = ["resume", "trust", "loggers", "checkpoint.mirror", "data.allow_change"]
OPERATIONAL_KEYS += ["launch.jobs", "launch.timeout_s", "launch.max_restarts"]


@dataclass
class SweepRun:
    """One run of a sweep: its `folder`, its `summary`, and its values for the `settings` that differ between runs."""

    folder: Path
    summary: dict[str, Any]
    settings: dict[str, Any]

    @property
    def best(self) -> dict[str, Any]:
        """The monitored "metric" with its "mode", and its best "value" and "step". Empty if none is monitored."""
        best = self.summary.get("best") or {}
        return best if best.get("metric") else {}

    @property
    def metrics(self) -> dict[str, float | None]:
        """The last validation's and the test's metrics, without the counts of samples and tokens."""
        metrics = self.summary.get("metrics", {})
        return {name: value for name, value in metrics.items() if not name.endswith(("/samples", "/tokens"))}

    @property
    def cost(self) -> float:
        """The best value, negated if higher is better, so that a lower cost is always better. Infinite if unknown."""
        if (value := self.best.get("value")) is None:
            return math.inf
        return -value if self.best["mode"] == "max" else value


def read_job(run: Path) -> dict[str, Any]:
    """Return the identity and the swept settings of the job in the folder `run`. Empty if they were not recorded."""
    try:
        return json.loads((run / JOB).read_bytes())
    except (OSError, ValueError):
        return {}


def config_of(run: Path) -> Any:
    """Return the unresolved config of the last job that ran in the folder `run`. Empty if it was not recorded."""
    return OmegaConf.to_container(OmegaConf.load(run / CONFIG)) if (run / CONFIG).exists() else {}


def find_runs(folder: Path) -> list[Path]:
    """Return each folder in or below `folder` that has a run's summary.json. Refuses a `folder` that does not exist."""
    if not folder.is_dir():
        raise Refusal(f"there is no folder {folder}.", "Name a sweep's folder, such as multirun/DATE/TIME.")
    return sorted(path.parent for path in folder.rglob(summary.NAME) if summary.read(path.parent))


def rank(folders: list[Path]) -> list[SweepRun]:
    """Read the runs in `folders`, and return them with the best first and the failed ones last.

    Runs that monitor different metrics are ranked apart. The metric that most runs monitor comes first.
    """
    settings = _settings_by_run(folders)
    keys = dict.fromkeys(key for values in settings.values() for key in values)
    varying = [key for key in keys if len({repr(values.get(key)) for values in settings.values()}) > 1]
    runs = [
        SweepRun(folder, summary.read(folder), {key: settings[folder].get(key) for key in varying})
        for folder in folders
    ]
    metrics = [name for name, _ in Counter(run.best["metric"] for run in runs if run.best).most_common()] + [None]
    return sorted(
        runs, key=lambda run: (run.summary["status"] == "failed", metrics.index(run.best.get("metric")), run.cost)
    )


def _settings_by_run(folders: list[Path]) -> dict[Path, dict[str, Any]]:
    """Return each run's flat settings, with the swept ones first.

    Sweeping a config group, as in `optimizer=sgd,adamw`, changes many keys under `optimizer.`. The report shows only
    the choice, sgd or adamw, and leaves those keys out. Such a key is kept in two cases: if the key was swept itself,
    or if it differs between two runs that made the same choice.
    """
    swept = {folder: read_job(folder).get("swept", {}) for folder in folders}
    configs = {
        folder: {key: value for key, value in flatten(config_of(folder)).items() if not matches(key, OPERATIONAL_KEYS)}
        for folder in folders
    }
    groups = {key for choices in swept.values() for key in choices if "." not in key and key != "seed"}
    for folder, choices in swept.items():  # A grid that was extended later may sweep a group that this run did not.
        if groups - choices.keys() and (recorded := folder / ".hydra" / "hydra.yaml").exists():
            chosen = OmegaConf.load(recorded).hydra.runtime.choices
            swept[folder] = {group: chosen[group] for group in groups if group in chosen} | choices
    # Maps a key and its group's choice, such as ("optimizer.lr", "'sgd'"), to the values that the key has in such runs.
    seen = defaultdict(set)
    for folder, config in configs.items():
        for key, value in config.items():
            seen[key, repr(swept[folder].get(key.split(".")[0]))].add(repr(value))
    kept = {key for (key, _), values in seen.items() if len(values) > 1 or key.split(".")[0] not in groups}
    return {
        folder: choices
        | {key: value for key, value in configs[folder].items() if key in kept or key in choices}
        | {"environment": read_job(folder).get("environment")}
        for folder, choices in swept.items()
    }


def format_report(runs: list[SweepRun]) -> str:
    """Format the ranked `runs` as a table, followed by the means over seeds and by each failure's cause."""
    rows = _rows(runs)
    metrics = sorted({run.best["metric"] for run in runs if run.best})
    columns = [key for key in rows[0] if key not in ("error", "folder") and (key != "metric" or len(metrics) > 1)]
    sections = [f"Ranked by the best {' or '.join(metrics) or 'metric'}:\n" + _table(rows, columns)]
    if means := _means_over_seeds(runs):
        sections.append("Over seeds:\n" + _table(means, [key for key in means[0] if key != "metrics"]))
        settings = [key for key in means[0] if key not in ("seeds", "mean", "std", "metrics")]
        by_metric = [
            {"metric": name} | {key: group[key] for key in settings} | group["metrics"][name]
            for name in dict.fromkeys(name for group in means for name in group["metrics"])
            for group in means
            if name in group["metrics"]
        ]
        if by_metric:
            sections.append("Each metric's last value, over seeds:\n" + _table(by_metric, list(by_metric[0])))
    if repeats := sum(len(group) for group in _by_settings(runs) if _repeats_a_seed(group)):
        sections.append(
            f"{repeats} runs are in no mean over seeds, since some of them have the same settings and the same seed. "
            "Report on a folder that has each run once."
        )
    for place, run in enumerate(runs, start=1):
        if error := run.summary.get("error"):
            sections.append(
                f"#{place} failed ({run.folder}):\n" + textwrap.indent(run.summary.get("cause") or error, "  ")
            )
    return "\n\n".join(sections)


def write(runs: list[SweepRun], path: Path, as_json: bool) -> None:
    """Write the ranked `runs` to `path`: as JSON, with the means over seeds, if `as_json` is true, or else as CSV."""
    rows = _rows(runs)
    if as_json:
        write_json(path, {"runs": rows, "over_seeds": _means_over_seeds(runs)})
    else:
        cells = ([cell if isinstance(cell, int | float | None) else str(cell) for cell in row.values()] for row in rows)
        write_csv(path, list(rows[0]), cells)


def _rows(runs: list[SweepRun]) -> list[dict[str, Any]]:
    """Return one row for each of the ranked runs, as the CSV and JSON files have them."""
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


def _means_over_seeds(runs: list[SweepRun]) -> list[dict[str, Any]]:
    """Return a row for each group of finished runs that differ only in the seed.

    The row has the mean and the standard deviation of the runs' best values. Under "metrics", it has the same two
    statistics for the last value of each metric.
    """
    groups = [group for group in _by_settings(runs) if not _repeats_a_seed(group)]
    rows = []
    for group in sorted(groups, key=lambda group: statistics.fmean(run.cost for run in group)):
        settings = {key: value for key, value in group[0].settings.items() if key != "seed"}
        names = dict.fromkeys(name for run in group for name in run.metrics)
        metrics = {name: _spread([run.metrics.get(name) for run in group]) for name in names}
        rows.append(settings | _spread([run.best.get("value") for run in group]) | {"metrics": metrics})
    return rows


def _by_settings(runs: list[SweepRun]) -> list[list[SweepRun]]:
    """Group the finished runs by all their settings but the seed. The result is empty if the seed does not vary."""
    groups = defaultdict(list)
    for run in runs:
        if "seed" in run.settings and run.summary["status"] == "finished" and (run.cost < math.inf or run.metrics):
            groups[repr(run.settings | {"seed": None})].append(run)
    return list(groups.values())


def _repeats_a_seed(group: list[SweepRun]) -> bool:
    """Return whether two runs of `group` have one seed. A run that counted twice would shrink the spread."""
    return len({repr(run.settings["seed"]) for run in group}) < len(group)


def _spread(values: list[float | None]) -> dict[str, Any]:
    """Return the number, the mean and the standard deviation of those `values` that are not None."""
    known = [value for value in values if value is not None]
    mean, std = statistics.fmean(known) if known else None, statistics.stdev(known) if len(known) > 1 else None
    return {"seeds": len(known), "mean": mean, "std": std}


def _table(rows: list[dict[str, Any]], columns: list[str]) -> str:
    cells = [_shortened([format_number(row[column]) for row in rows]) for column in columns]
    return format_table(columns, list(map(list, zip(*cells, strict=True))))


def _shortened(column: list[str]) -> list[str]:
    """Cut the long texts of a table's `column`, unless that would make two different texts equal."""
    cut = [text if len(text) <= 60 else text[:57] + "..." for text in column]
    return cut if len(set(cut)) == len(set(column)) else column
