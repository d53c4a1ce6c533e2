"""metrics.jsonl and the TensorBoard events across a resume: each ends with one value a tag and step."""

import json
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from harness.files import replacing

METRICS, EVENTS = "metrics.jsonl", "tensorboard"
CONFIG_TAG = "config"


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """A line that a kill cut short is passed over."""
    for line in (run / METRICS).read_bytes().splitlines() if (run / METRICS).exists() else []:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            yield row


def copy(source: Path, run: Path) -> None:
    """Start a run's history from that of the run that it resumes."""
    if source.resolve() == run.resolve():
        return
    if (source / METRICS).exists():
        shutil.copyfile(source / METRICS, run / METRICS)
    for events in (source / EVENTS).glob("events.out.tfevents.*"):
        (run / EVENTS).mkdir(exist_ok=True)
        shutil.copyfile(events, run / EVENTS / events.name)


def rewind(run: Path, step: int, validated: bool) -> None:
    """Drop what was logged after the checkpoint of `step`, which was saved before or after that step's validation."""

    def stays(at: int, tag: str) -> bool:
        if at == step > 0:
            return validated or not tag.startswith(("val/", "perf/checkpoint"))
        # The config and the hyperparameters, at step 0, go too: the resumed run writes its own.
        return at < step and not (at == 0 and tag.startswith((CONFIG_TAG + "/", "_hparams_/")))

    if (run / METRICS).exists():
        rows = [row for row in read_metrics(run) if all(stays(row["step"], tag) for tag in row)]
        with replacing(run / METRICS) as aside:
            aside.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for path in list((run / EVENTS).glob("events.out.tfevents.*")):
        events = [(record, Event.FromString(record[12:-4])) for record in _records(path.read_bytes())]
        kept = [record for record, event in events if all(stays(event.step, it.tag) for it in event.summary.value)]
        with replacing(path) as aside:
            aside.write_bytes(b"".join(kept))


def _records(content: bytes) -> Iterator[bytes]:
    """Whole TFRecords: a length of 8 bytes, its checksum of 4, the data, and its checksum."""
    start = 0
    while start + 16 <= len(content):
        end = start + 16 + struct.unpack_from("<Q", content, start)[0]
        if end <= len(content):
            yield content[start:end]
        start = end
