"""Each validation sample's prediction as a row of a CSV file."""

from pathlib import Path
from typing import Any

from torch import Tensor

from harness.reporting.tables import write_csv


def write(path: Path, records: dict[str, Tensor], classes: list[str] | None, dataset: Any) -> None:
    """Write a validation's records, with class names for class numbers."""
    columns = {"index": records["index"].tolist()}
    if hasattr(dataset, "sample_name"):
        columns["sample"] = [dataset.sample_name(index) for index in columns["index"]]
    names = dict(enumerate(classes or []))
    for key, values in records.items():
        named = key in ("label", "prediction") and not values.is_floating_point()
        columns.setdefault(key, [names.get(value, value) if named else value for value in values.tolist()])
    write_csv(path, list(columns), zip(*columns.values(), strict=True))
