"""The names of the files in which a run keeps its history. What a resume cuts from them goes to a file beside them."""

from pathlib import Path

from harness.files import append, replacing

METRICS, EVENTS = "metrics.jsonl", "tensorboard"
EVENT_FILES = f"{EVENTS}/events.out.tfevents.*"
# TensorBoard reads only the files that have "tfevents" in their names.
SUPERSEDED_METRICS, SUPERSEDED_EVENTS = "superseded-metrics.jsonl", "superseded-events"
ALL = (SUPERSEDED_METRICS, SUPERSEDED_EVENTS, METRICS, EVENT_FILES)


def set_aside(run: Path, name: str, content: bytes) -> None:
    """Keep what is about to be cut from the history file of this name."""
    is_text = name.endswith(".jsonl")
    ending = b"\n" if is_text and content and not content.endswith(b"\n") else b""
    append(run / (SUPERSEDED_METRICS if is_text else SUPERSEDED_EVENTS), content + ending)


def take_over(run: Path, name: str, content: bytes) -> None:
    """Give a history file the content of a copy from elsewhere. What only the present file has is set aside."""
    present = (run / name).read_bytes() if (run / name).exists() else b""
    if name in (SUPERSEDED_METRICS, SUPERSEDED_EVENTS):
        if content not in present:
            append(run / name, content.removeprefix(present))
        return
    if not content.startswith(present):
        set_aside(run, name, present)
    with replacing(run / name) as aside:
        aside.write_bytes(content)
