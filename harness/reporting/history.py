"""Keeps a run's history, which is metrics.jsonl and the TensorBoard events, consistent across a resume.

A resumed run repeats the steps after its checkpoint, and logs them again. `rewind` first cuts those steps from the
history, so that each tag keeps one value per step. Nothing is deleted: the cut entries are appended to the run's
`superseded-*` files.
"""

import json
import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from harness.checkpoint import history_files
from harness.checkpoint.history_files import EVENT_FILES, METRICS
from harness.errors import Refusal
from harness.files import atomic_write
from harness.reporting import summary

CONFIG_TAG = "config"  # the tag of the config's text in TensorBoard
BY_TOKENS = "by_tokens/"  # the prefix of the TensorBoard curves whose x-axis is the number of tokens, not the step
VALIDATION_PREFIXES = ("val/", "val_raw/", "val_by_class/")
# The tags of the config, the hyperparameters and the charts' layout. Every job of a run, including one that resumes,
# logs these again at step 0. So `rewind` cuts the copies that an earlier job has logged.
_WRITTEN_BY_EACH_JOB = (CONFIG_TAG + "/", "_hparams_/", "custom_scalars__config__")


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """Iterate over the rows of metrics.jsonl in the folder `run`. Incomplete or damaged lines are skipped."""
    return filter(None, map(_parse_row, history_files.read(run, METRICS).splitlines()))


def had_a_checkpoint(run: Path) -> bool:
    """Return whether the summary or the metrics in the folder `run` prove that the run once had a checkpoint."""
    content = summary.read(run)
    has_ended = content.get("status") in ("finished", "stopped") and content.get("step") and (run / METRICS).exists()
    return bool(has_ended) or history_files.records_a_checkpoint(run)


def require_no_earlier_run(run: Path) -> None:
    """Refuse to start from step 0 in the folder `run` if it has the history of a run whose checkpoints are gone."""
    if had_a_checkpoint(run):
        raise Refusal(
            f"{run} holds the history of a run, but none of its checkpoints.",
            "To resume the run, put its checkpoints back in checkpoints/. Otherwise start in another folder.",
        )


def copy(source: Path, run: Path) -> None:
    """Replace the history in the folder `run` with a copy of the history in `source`, the resumed run's folder."""
    if source.resolve() == run.resolve() or not (source / METRICS).exists():
        return
    rewind(run, 0, validated=False)
    for path in (source / METRICS, *source.glob(EVENT_FILES)):
        history_files.replace_with_copy(run, path.relative_to(source).as_posix(), path.read_bytes())


def rewind(run: Path, step: int, validated: bool, tokens: int = 0, kept_tags: Collection[str] = ()) -> None:
    """Cut from the history in the folder `run` everything that was logged after the checkpoint of `step`.

    `validated` says whether the checkpoint was saved after that step's validation. If not, the step's validation and
    checkpoint metrics are cut too, since the resumed run will log them again. The exception is the `kept_tags`,
    which the user's code had logged at that step before the save. `tokens` is the number of tokens that the run had
    trained on at `step`, and says where to cut the curves whose x-axis is in tokens.
    """
    # The commands import this module at start-up, and should not have to wait for tensorboard.
    from tensorboard.compat.proto.event_pb2 import Event

    def is_kept(logged_step: int, tag: str) -> bool:
        if tag.startswith(BY_TOKENS):
            return is_kept(step, tag.removeprefix(BY_TOKENS)) if logged_step == tokens else logged_step < tokens
        if logged_step == step > 0:
            is_kept_tag = tag.removesuffix("/text_summary") in kept_tags  # TensorBoard's writer extends a text's tag.
            return validated or is_kept_tag or not tag.startswith((*VALIDATION_PREFIXES, "perf/checkpoint"))
        return logged_step < step and not (logged_step == 0 and tag.startswith(_WRITTEN_BY_EACH_JOB))

    def keeps_line(line: bytes) -> bool:
        row = _parse_row(line)
        return row is not None and all(is_kept(row["step"], tag) for tag in row)

    def keeps_event(record: bytes) -> bool:
        event = Event.FromString(record[12:-4])
        return all(is_kept(event.step, value.tag) for value in event.summary.value)

    def rewrite(path: Path, entries: Iterable[bytes], keeps: Callable[[bytes], bool]) -> None:
        kept, cut = bytearray(), bytearray()
        for entry in entries:
            (kept if keeps(entry) else cut).extend(entry)
        history_files.set_aside(run, path.name, bytes(cut))
        with atomic_write(path) as temporary:
            temporary.write_bytes(kept)

    if (run / METRICS).exists():
        rewrite(run / METRICS, (line + b"\n" for line in (run / METRICS).read_bytes().splitlines()), keeps_line)
    for path in list(run.glob(EVENT_FILES)):
        rewrite(path, _tf_records(path.read_bytes()), keeps_event)


def _parse_row(line: bytes) -> dict[str, Any] | None:
    """Return a line of metrics.jsonl as a dict with a step, or None if the line is damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _tf_records(content: bytes) -> Iterator[bytes]:
    """Yield an event file's complete TFRecords. Each has an 8-byte length, a 4-byte CRC, the data, and another CRC."""
    start = 0
    while start + 16 <= len(content):
        end = start + 16 + struct.unpack_from("<Q", content, start)[0]
        if end <= len(content):
            yield content[start:end]
        start = end
