"""metrics.jsonl and the TensorBoard events across a resume: each ends with one value a tag and step.

Nothing is deleted. What a resume goes back on is moved to the superseded files of `history_files`.
"""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.checkpoint.history_files import EVENT_FILES, METRICS, set_aside, take_over
from harness.errors import Refusal
from harness.files import replacing
from harness.reporting import summary

CONFIG_TAG = "config"


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """A line that a kill cut short is passed over."""
    return filter(None, map(_row, _lines(run)))


def shows_a_checkpoint(run: Path) -> bool:
    """Whether the history proves that the run once had one. A save begins only after the one before it is complete."""
    ended = summary.read(run)
    has_ended = ended.get("status") in ("finished", "stopped") and bool(ended.get("step")) and (run / METRICS).exists()
    return has_ended or sum(b'"perf/checkpoint_stall_s"' in line for line in _lines(run)) > 1


def require_no_earlier_run(run: Path) -> None:
    """Refuse to start from step 0 in the folder of a run whose checkpoints are gone."""
    if shows_a_checkpoint(run):
        raise Refusal(
            f"{run} holds the history of a run, but none of its checkpoints.",
            "Put them back in checkpoints/ to go on, or start in another folder.",
        )


def copy(source: Path, run: Path) -> None:
    """Start a run's history from that of the run that it resumes."""
    if source.resolve() == run.resolve() or not (source / METRICS).exists():
        return
    rewind(run, 0, validated=False)
    for path in (path for pattern in (METRICS, EVENT_FILES) for path in source.glob(pattern)):
        take_over(run, path.relative_to(source).as_posix(), path.read_bytes())


def rewind(run: Path, step: int, validated: bool) -> None:
    """Set aside what was logged after the checkpoint of `step`, which was saved before or after its validation."""

    from tensorboard.compat.proto.event_pb2 import Event  # not at the top, as a command starts without it

    def stays(at: int, tag: str) -> bool:
        if at == step > 0:
            return validated or not tag.startswith(("val/", "perf/checkpoint"))
        # The config and the hyperparameters, at step 0, go too: the resumed run writes its own.
        return at < step and not (at == 0 and tag.startswith((CONFIG_TAG + "/", "_hparams_/")))

    def keep_only(path: Path, parts: list[tuple[bytes, bool]]) -> None:
        set_aside(run, path.name, b"".join(content for content, is_kept in parts if not is_kept))
        with replacing(path) as aside:
            aside.write_bytes(b"".join(content for content, is_kept in parts if is_kept))

    if (run / METRICS).exists():
        rows = [(line + b"\n", _row(line)) for line in _lines(run)]
        keep_only(
            run / METRICS, [(line, bool(row and all(stays(row["step"], it) for it in row))) for line, row in rows]
        )
    for path in list(run.glob(EVENT_FILES)):
        events = [(record, Event.FromString(record[12:-4])) for record in _records(path.read_bytes())]
        keep_only(
            path, [(record, all(stays(it.step, value.tag) for value in it.summary.value)) for record, it in events]
        )


def _lines(run: Path) -> list[bytes]:
    return (run / METRICS).read_bytes().splitlines() if (run / METRICS).exists() else []


def _row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _records(content: bytes) -> Iterator[bytes]:
    """Whole TFRecords: a length of 8 bytes, its checksum of 4, the data, and its checksum."""
    start = 0
    while start + 16 <= len(content):
        end = start + 16 + struct.unpack_from("<Q", content, start)[0]
        if end <= len(content):
            yield content[start:end]
        start = end
