"""The files in which a run keeps its history: metrics.jsonl and TensorBoard's events.

When a run resumes from a checkpoint, the records of later steps are cut from these files. But no history is ever
deleted. The records that are cut are *set aside*: they are appended to a `superseded-*` file in the run's folder.
"""

from pathlib import Path

from harness.files import append, atomic_write

METRICS = "metrics.jsonl"
EVENTS = "tensorboard"
EVENT_FILES = f"{EVENTS}/events.out.tfevents.*"
SUPERSEDED_METRICS = "superseded-metrics.jsonl"
SUPERSEDED_EVENTS = "superseded-events"  # TensorBoard ignores this file, since its name lacks "tfevents".
ALL = (SUPERSEDED_METRICS, SUPERSEDED_EVENTS, METRICS, EVENT_FILES)


def read(run: Path, name: str) -> bytes:
    """Return the content of the history file `name` in the folder `run`. A missing file counts as empty."""
    return (run / name).read_bytes() if (run / name).exists() else b""


def records_a_checkpoint(run: Path) -> bool:
    """Return whether the metrics in the folder `run` prove that the run once had a complete checkpoint.

    One logged save proves nothing, because a save is logged when it begins and may never complete. But a save begins
    only after the previous save is complete, so two logged saves prove that the first one completed.
    """
    return read(run, METRICS).count(b'"perf/checkpoint_stall_s"') > 1


def set_aside(run: Path, name: str, content: bytes) -> None:
    """Append `content`, which is about to be cut from the history file `name`, to the superseded history in `run`."""
    is_text = name.endswith(".jsonl")
    ending = b"\n" if is_text and content and not content.endswith(b"\n") else b""
    append(run / (SUPERSEDED_METRICS if is_text else SUPERSEDED_EVENTS), content + ending)


def replace_with_copy(run: Path, name: str, content: bytes) -> None:
    """Replace the history file `name` in the folder `run` with `content`, which is a copy from elsewhere.

    The file's present content is set aside first, unless the copy merely extends it. If `name` is itself a superseded
    file, the file is never replaced. Instead, the part of `content` that is new is appended to the file.
    """
    present = read(run, name)
    if name in (SUPERSEDED_METRICS, SUPERSEDED_EVENTS):
        if content not in present:
            append(run / name, content.removeprefix(present))
        return
    if not content.startswith(present):
        set_aside(run, name, present)
    with atomic_write(run / name) as aside:
        aside.write_bytes(content)
