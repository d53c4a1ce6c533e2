"""The supervisor's use of a job's folder: locking it, and recording the job's config and any failure in it.

The supervisor is the process that starts the ranks. `runs/run_folder.py` has the ranks' use of the folder.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from harness.checkpoint import folder as checkpoints
from harness.checkpoint import history_files
from harness.checkpoint.remote import remote_storage
from harness.checkpoint.stored_settings import StoredSettings
from harness.cli.hydra_values import unresolved
from harness.config.schema import Config
from harness.credentials import redact_config, redact_text
from harness.errors import HarnessError, Refusal, Stopped, listing
from harness.files import write_json
from harness.reporting import history, summary, sweep

# A job records this text as its parent if `resume` may have another value in each job of the sweep.
_OWN_PARENTS = "checkpoints of their own"


@dataclass
class JobRequest:
    """One job that Hydra asks for, and its folder.

    Attributes:
        command: The command's name.
        composed: The config that Hydra has composed.
        hydra: Hydra's own config.
        folder: The job's folder.
        checkpoint: The checkpoint whose settings the job starts from, if there is one.
        effective: The config that the job runs with, or None until it is decided. In a resume it differs from
            `composed`.
        config_hash: In a sweep, the hash that identifies the job's config.
        environment_hash: In a sweep, a hash of the environment variables that the config reads, if it reads any.
        swept: In a sweep, the job's values of the settings that vary.
        sweep: In a sweep, the name of the sweep's folder.
    """

    command: str
    composed: DictConfig
    hydra: Any
    folder: Path
    checkpoint: StoredSettings | None = None
    effective: DictConfig | None = None
    config_hash: str | None = None
    environment_hash: str | None = None
    swept: dict[str, Any] = field(default_factory=dict)
    sweep: str | None = None

    @property
    def has_checkpoints(self) -> bool:
        """Whether the job's folder holds any checkpoint."""
        return bool(checkpoints.by_step(self.folder / "checkpoints"))

    @contextlib.contextmanager
    def locked_folder(self, config: Config, restarted: bool) -> Iterator[None]:
        """Lock the job's folder inside the block. If the folder is unused so far, record the job's config in it.

        Args:
            config: The job's config.
            restarted: Whether a launcher, such as torchrun or Slurm, may have run this same job before.

        Raises:
            Refusal: Another job is running in the folder, or the folder belongs to another run.
        """
        folder = self.folder
        with checkpoints.locked_run(folder, "hydra.run.dir"):
            if self.command != "train" and (self.has_checkpoints or (folder / history_files.METRICS).exists()):
                raise Refusal(
                    f"{folder} is a training run's folder, whose summary would be lost.", "Set another hydra.run.dir."
                )
            checkpoints.require_no_other_run(folder, config.resume, restarted)
            if self.has_checkpoints:
                if self.config_hash and sweep.read_job(folder).get("identity") != self.config_hash:
                    raise Refusal(
                        f"{folder} holds a job with another config.", "Leave hydra.sweep.subdir at its default."
                    )
            elif not history.had_a_checkpoint(folder):
                self.record_config()
            elif config.resume in (None, "auto") and not config.checkpoint.mirror:
                # An earlier run saved checkpoints here, but they are gone, and there is no mirror to fetch them from.
                # So this job would start from step 0 in that run's folder.
                history.require_no_earlier_run(folder)
            yield

    def notes_on_resume(self, resume: str | None) -> list[str]:
        """Return a note if `resume` is "auto" but the folder's name has a time stamp.

        Each command then gets a new folder, in which `resume=auto` finds no checkpoint.
        """
        section = "sweep" if self.sweep else "run"
        if resume != "auto" or "${now:" not in str(unresolved(self.hydra[section])["dir"]):
            return []
        return [
            f"resume=auto looks in the run's folder, whose name has the time in it. For a later command to go on from "
            f"this one, set hydra.{section}.dir"
        ]

    def parent_of_the_other_jobs(self) -> str | None:
        """Return the checkpoint that the other jobs of this job's sweep were forked from, or None if they were not.

        Raises:
            Refusal: The other jobs have not all started from the same point.
        """
        others = (path.parents[1] for path in self.folder.parent.glob(f"*/{sweep.JOB}"))
        parents = {sweep.read_job(folder).get("parent") for folder in others if folder != self.folder}
        if len(parents) > 1 or _OWN_PARENTS in parents:
            starts = listing(sorted(parent or "new weights" for parent in parents))
            raise Refusal(
                f"this job has no checkpoint yet, and the other jobs of its sweep have started from {starts}.",
                "Say where this job starts, with resume=PATH or resume=null in place of resume=auto.",
            )
        return next(iter(parents), None)

    def record_config(self) -> None:
        """Write Hydra's usual files to `.hydra/`, without secrets. Also write the file `sweep.JOB`.

        conf/launching.yaml stops Hydra from writing its files itself. Hydra would write them before the job has checked
        the folder, and so could overwrite the files of another run.
        """
        job: dict[str, Any] = {"identity": self.config_hash, "swept": self.swept}
        if self.environment_hash:
            job["environment"] = self.environment_hash
        if self.sweep and self.checkpoint and self.command == "train":
            job["parent"] = sweep.read_job(self.folder).get("parent")
            if not self.checkpoint.is_in_own_folder:
                path = self.checkpoint.path
                job["parent"] = path if remote_storage.is_url(path) else str(Path(path).resolve())
                if "resume" in self.swept or OmegaConf.is_interpolation(self.composed, "resume"):
                    job["parent"] = _OWN_PARENTS
        write_json(self.folder / sweep.JOB, redact_config(job))
        contents = {
            sweep.CONFIG: unresolved(self.effective or self.composed),
            Path(".hydra", "hydra.yaml"): {"hydra": unresolved(self.hydra)},
            Path(".hydra", "overrides.yaml"): unresolved(self.hydra.overrides.task),
        }
        for name, content in contents.items():
            OmegaConf.save(redact_config(content), self.folder / name)

    def record_failure(self, error: HarnessError, step: int | None = None) -> None:
        """Record in summary.json that the job ended with `error`, when the ranks had reached `step`.

        If `error` is a refusal or a stop, and the folder has the summary of an earlier job that finished or stopped,
        that summary is kept.
        """
        earlier = summary.read(self.folder)
        if isinstance(error, Refusal | Stopped) and earlier.get("status") in ("finished", "stopped"):
            return
        failed = {"status": "failed", "error": redact_text(str(error)), "cause": redact_text(error.cause)}
        status = {"status": "stopped"} if isinstance(error, Stopped) else failed
        with contextlib.suppress(OSError):  # The disk may be full.
            self.record_config()
            summary.write(self.folder, {"step": 0, "metrics": {}} | earlier | status | ({"step": step} if step else {}))
