"""The datasets of a run that are evaluated: `data.val`, `data.val_sets` and `data.test`."""

import math
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from harness import seeding
from harness.config import targets
from harness.config.schema import Config
from harness.data import mixture
from harness.data.loading.source import DataSource
from harness.distributed.world import World
from harness.errors import Refusal


@dataclass
class EvaluationSets:
    """`validation` is by the prefix of each set's metrics: `val`, or `val/NAME`."""

    validation: dict[str, DataSource] = field(default_factory=dict)
    test: DataSource | None = None

    def replaced_by(self, given: "EvaluationSets") -> "EvaluationSets":
        """These, with the given ones in place of those of the same names. `val` stays the first."""
        joined = sorted((self.validation | given.validation).items(), key=lambda it: it[0] != "val")
        return EvaluationSets(dict(joined), given.test or self.test)

    @property
    def prefixes(self) -> list[str]:
        """Those of the validation metrics. A mixture's sources together make up `val`."""
        is_mixed = "val" not in self.validation and any(it.weight for it in self.validation.values())
        return [*(["val"] if is_mixed else []), *self.validation]

    def behind(self, metric: str) -> list[DataSource]:
        """Those from which a metric is computed: the one whose prefix it has, or else a mixture's."""
        prefix = max((it for it in self.validation if metric.startswith(f"{it}/")), key=len, default=None)
        return [self.validation[prefix]] if prefix else [it for it in self.validation.values() if it.weight]

    @property
    def all(self) -> list[DataSource]:
        """Every one of them."""
        return [*self.validation.values(), *filter(None, [self.test])]


def build(
    data: Mapping[str, Any], config: Config, world: World, classes: list[str] | None, only: list[str] | None = None
) -> EvaluationSets:
    """Collective. From a `data` section, whose entries may be specs or the datasets themselves; or `only` some keys."""
    sets, mixed = EvaluationSets(), mixture.validation_sets(data.get("val")) or {}
    for key, dataset in datasets_in(data).items():
        if only is None or key in only:
            with nullcontext() if key == "val" else seeding.preserved():  # a task's constructor draws what follows
                source = DataSource(key, dataset, data.get("collate"), config, world, classes)
            source.weight = mixed[name][1] if (name := key.removeprefix("val_sets.")) in mixed and name != key else None
            if key == "test":
                sets.test = source
            else:
                sets.validation[key.replace("val_sets.", "val/")] = source
    return sets


def with_mixture_means(metrics: dict[str, float], sets: Mapping[str, DataSource]) -> dict[str, float]:
    """The metrics, after those of a mixture as a whole: its sources' means by their weights, and their counts' sums."""
    weights = {prefix: it.weight for prefix, it in sets.items() if it.weight}
    whole = next(iter(weights), "").rpartition("/")[0]
    if not weights or whole in sets:
        return metrics
    first, means = f"{next(iter(weights))}/", {}
    names = [name.removeprefix(first) for name in metrics if name.startswith(first)]
    for name in (name for name in names if all(f"{prefix}/{name}" in metrics for prefix in weights)):
        values, shares = [metrics[f"{prefix}/{name}"] for prefix in weights], list(weights.values())
        mean = sum(value * share for value, share in zip(values, shares, strict=True)) / sum(shares)
        means[f"{whole}/{name}"] = sum(values) if name in ("samples", "tokens") else mean
    if f"{whole}/perplexity" in means and f"{whole}/loss" in means:
        means[f"{whole}/perplexity"] = math.exp(min(means[f"{whole}/loss"], 700))
    return means | metrics


def datasets_in(data: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are evaluated, by their keys under `data`."""
    found = {"val": data["val"]} if data.get("val") is not None else {}
    if (mixed := mixture.validation_sets(data.get("val"))) is not None:
        found = {f"val_sets.{name}": spec for name, (spec, _) in mixed.items()}
        for name in mixed.keys() & val_sets_in(data).keys():
            raise Refusal(f"both data.sources and data.val_sets have the name {name}.", "Rename one.")
    found |= {f"val_sets.{name}": dataset for name, dataset in val_sets_in(data).items()}
    return found | ({"test": data["test"]} if _is_dataset(data.get("test")) else {})


def val_sets_in(data: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `data.val_sets` that are not null."""
    given = data.get("val_sets") or {}
    if not isinstance(given, Mapping) or targets.is_spec(given):
        raise Refusal("data.val_sets must name each of its datasets.", "Write data.val_sets.NAME for each.")
    for name, dataset in given.items():
        if not re.fullmatch(r"\w[\w-]*", str(name)):
            raise Refusal(f"data.val_sets has the name {name!r}.", "Keep to letters, digits, _ and -.")
        if dataset is not None and not _is_dataset(dataset):
            raise Refusal(f"data.val_sets.{name} is not a dataset.", "Give it a _target_, or pass the dataset itself.")
    return {str(name): dataset for name, dataset in given.items() if dataset is not None}


def _is_dataset(value: Any) -> bool:
    """Beside specs, a plain value is a variable for them to refer to."""
    return targets.is_spec(value) or not (type(value) is dict or isinstance(value, str | int | float | None))
