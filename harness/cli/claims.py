"""A job's folder: keeping it from other jobs, and recording in it what was asked for and how it ended."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from harness.checkpoint import folder as checkpoints
from harness.checkpoint import history_files
from harness.checkpoint.stored_settings import Stored
from harness.config.schema import Config
from harness.credentials import hidden, scrubbed_config
from harness.errors import HarnessError, Refusal, Stopped
from harness.files import write_json
from harness.reporting import history, summary, sweep


@dataclass
class Request:
    """One job, as Hydra composed it."""

    command: str
    composed: DictConfig
    hydra: Any
    folder: Path
    checkpoint: Stored | None = None  # the one whose settings the job starts from
    identity: str | None = None  # in a sweep: of the config
    swept: dict[str, Any] | None = None
    sweep: str | None = None  # the name of the sweep's folder

    @property
    def has_checkpoints(self) -> bool:
        """Whether the folder holds any."""
        return bool(checkpoints.by_step(self.folder / "checkpoints"))

    def notes_on_resume(self, resume: str | None) -> list[str]:
        """A note if `resume=auto` looks in a folder that is new at each start."""
        section = "sweep" if self.sweep else "run"
        if resume != "auto" or "${now:" not in str(OmegaConf.to_container(self.hydra[section])["dir"]):  # type: ignore[index, call-overload]
            return []
        return [
            f"resume=auto looks in the run's folder, whose name has the time in it. For a later command to go on from "
            f"this one, set hydra.{section}.dir"
        ]

    def record(self) -> None:
        """Hydra's usual files. Hydra itself would write them before the job can refuse another run's folder."""
        write_json(self.folder / sweep.JOB, scrubbed_config({"identity": self.identity, "swept": self.swept or {}}))
        contents = {
            sweep.CONFIG: self.composed,
            Path(".hydra", "hydra.yaml"): OmegaConf.create({"hydra": OmegaConf.to_container(self.hydra)}),
            Path(".hydra", "overrides.yaml"): self.hydra.overrides.task,
        }
        for name, content in contents.items():
            plain = OmegaConf.to_container(content)
            OmegaConf.save(content if scrubbed_config(plain) == plain else scrubbed_config(plain), self.folder / name)

    def record_failure(self, error: HarnessError, step: int | None = None) -> None:
        """`step` is the one that the ranks had reached. A refusal leaves an earlier run's summary as it is."""
        known = summary.read(self.folder)
        if isinstance(error, Refusal | Stopped) and known.get("status") in ("finished", "stopped"):
            return
        failed = {"status": "failed", "error": hidden(str(error)), "cause": hidden(error.cause)}
        status = {"status": "stopped"} if isinstance(error, Stopped) else failed
        with contextlib.suppress(OSError):  # the disk may be full
            self.record()
            summary.write(self.folder, {"step": 0, "metrics": {}} | known | status | ({"step": step} if step else {}))


@contextlib.contextmanager
def claimed(request: Request, config: Config, restarted: bool) -> Iterator[None]:
    """Hold the job's folder inside the block, unless it belongs to another run."""
    folder = request.folder
    with checkpoints.reserved(folder, "hydra.run.dir"):
        if request.command != "train" and (request.has_checkpoints or (folder / history_files.METRICS).exists()):
            raise Refusal(
                f"{folder} is a training run's folder, whose summary would be lost.", "Set another hydra.run.dir."
            )
        if request.has_checkpoints:
            checkpoints.require_own(folder, config.resume, restarted)
            if request.identity and sweep.read_job(folder).get("identity") != request.identity:
                raise Refusal(f"{folder} holds a job with another config.", "Leave hydra.sweep.subdir at its default.")
        elif not history.shows_a_checkpoint(folder):
            request.record()
        elif config.resume in (None, "auto") and not config.checkpoint.mirror:  # a mirror may still have them
            history.require_no_earlier_run(folder)
        yield
