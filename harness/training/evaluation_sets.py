"""The datasets that a run is evaluated on: `data.val`, `data.val_sets` and `data.test`.

A validation set is known by the prefix of its metrics, which is `val` or `val/NAME`. The training data may be a
*mixture* of several weighted sources. Each source then has a validation set of its own, and the metrics under `val` are
the weighted means of those sets' metrics.
"""

import math
import os
import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from harness import seeding
from harness.config import targets
from harness.config.sections import DataSettings
from harness.data import mixture, text
from harness.data.formats import locations, tables
from harness.data.formats.pixel_range import PixelRange
from harness.data.loading.source import DataSource
from harness.distributed.world import World
from harness.errors import Refusal


@dataclass
class EvaluationSets:
    """A run's validation sets, by the prefix of their metrics, and its test set."""

    validation: dict[str, DataSource] = field(default_factory=dict)
    test: DataSource | None = None

    def replaced_by(self, given: "EvaluationSets") -> "EvaluationSets":
        """Return these sets together with the `given` ones, which replace any of the same name. `val` comes first."""
        joined = sorted((self.validation | given.validation).items(), key=lambda item: item[0] != "val")
        return EvaluationSets(dict(joined), given.test or self.test)

    @property
    def prefixes(self) -> list[str]:
        """The prefixes of all validation metrics, including `val` for the means of a mixture."""
        is_mixed = "val" not in self.validation and any(data.weight for data in self.validation.values())
        return [*(["val"] if is_mixed else []), *self.validation]

    def behind(self, metric: str) -> list[DataSource]:
        """Return the sets that `metric` is computed from: the set with the metric's prefix, or a mixture's sources."""
        prefix = max((known for known in self.validation if metric.startswith(f"{known}/")), key=len, default=None)
        return [self.validation[prefix]] if prefix else [data for data in self.validation.values() if data.weight]

    @property
    def all(self) -> list[DataSource]:
        """The validation sets, followed by the test set if there is one."""
        return [*self.validation.values(), *filter(None, [self.test])]


def build(
    data: Mapping[str, Any],
    settings: DataSettings,
    world: World,
    classes: list[str] | None,
    only: list[str] | None = None,
    pixel_range: PixelRange = None,
) -> EvaluationSets:
    """Collective. Build the validation sets and the test set.

    Args:
        data: The `data` section. Each entry is a dataset, or a dict with a `_target_` that builds one.
        settings: The settings that decide the batches.
        world: The job's ranks.
        classes: The training data's class names, to which the sets' labels are matched.
        only: If given, the keys under `data` of the only sets to build, such as `val_sets.night`.
        pixel_range: The value that is white in the training images. Each set that has no `pixel_range` gets it.
    """
    sets, mixed = EvaluationSets(), mixture.validation_sets(data.get("val")) or {}
    for key, dataset in datasets_in(data).items():
        if only is None or key in only:
            if pixel_range and targets.is_spec(dataset) and dataset.get("pixel_range", "") is None:
                dataset = dataset | {"pixel_range": pixel_range}
            # Building a dataset reseeds the global random generators, from which the task's constructor later draws.
            # Adding a test set or an entry of `val_sets` must not change the task's initial values, so the generators
            # are restored after those sets.
            with nullcontext() if key == "val" else seeding.preserved():
                source = DataSource(key, dataset, data.get("collate"), settings, world, classes)
            if key.startswith("val_sets.") and (name := key.removeprefix("val_sets.")) in mixed:
                source.weight = mixed[name][1]
            if key == "test":
                sets.test = source
            else:
                sets.validation[key.replace("val_sets.", "val/")] = source
    return sets


def require_not_trained_on(data: Mapping[str, Any]) -> None:
    """Refuse a test set or a named set whose file lies among the training files of the section `data`.

    A file that the training path names explicitly is allowed, since the user then wants metrics on training data.
    """
    train: Any = data.get("train")
    if not (targets.is_spec(train) and train["_target_"].startswith("harness.data.")):
        return
    path = train.get("path") or train.get("train_path")
    for key, spec in datasets_in(data).items():
        own = targets.is_spec(spec) and (spec.get("val_path") or spec.get("path") or spec.get("train_path"))
        if own == train.get("val_path"):  # `split_files` leaves that file out, so the corpus need not be listed again.
            continue
        if path and isinstance(own, str) and own not in locations.expand(path) and os.path.isfile(own):
            files = []
            with suppress(Refusal):  # The training path has no such files.
                files = locations.split_files(path, train.get("val_path"), (*tables.SUFFIXES, *text.SUFFIXES)).train
            if any(file.samefile(own) for file in files):
                raise Refusal(f"{own} is data.{key}, and would be trained on too.", "Move it out of the training data.")


def of_plain_weights(metrics: dict[str, float]) -> dict[str, float]:
    """Return `metrics` with the prefix `val_raw` in place of `val`, so that `val/loss` becomes `val_raw/loss`.

    A run with an EMA logs the metrics of its unaveraged weights under those names.
    """
    return {name.replace("/", "_raw/", 1): value for name, value in metrics.items()}


def with_mixture_means(metrics: dict[str, float], sets: Mapping[str, DataSource]) -> dict[str, float]:
    """Return the `metrics`. If the `sets` belong to the sources of a mixture, add the whole mixture's metrics.

    The mixture's metrics are the sources' means, weighted as in training. Counts of samples and tokens are added up.
    """
    weights = {prefix: data.weight for prefix, data in sets.items() if data.weight}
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
    """Return the validation and test datasets of the section `data`, by their dotted keys.

    Raises:
        Refusal: A mixture's source and an entry of `data.val_sets` have the same name.
    """
    found = {"val": data["val"]} if data.get("val") is not None else {}
    if (mixed := mixture.validation_sets(data.get("val"))) is not None:
        found = {f"val_sets.{name}": spec for name, (spec, _) in mixed.items()}
        if common := mixed.keys() & val_sets_in(data).keys():
            raise Refusal(f"both data.sources and data.val_sets have the name {min(common)}.", "Rename one.")
    found |= {f"val_sets.{name}": dataset for name, dataset in val_sets_in(data).items()}
    return found | ({"test": data["test"]} if _is_dataset(data.get("test")) else {})


def val_sets_in(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `val_sets` in the section `data` that are not null. Refuses an entry that is malformed."""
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
    """Return whether an entry of `data` is a dataset, or a spec that builds one.

    A string, a number or a plain dict is neither. Other keys may refer to such an entry, as in `${data.NAME}`.
    """
    return targets.is_spec(value) or not (type(value) is dict or isinstance(value, str | int | float | None))
