"""What is recorded about a run: its id, the checkpoint that it resumed from, its data, and its config."""

import json
import math
import uuid
from typing import Any

from harness import credentials, seeding
from harness.checkpoint import migrate
from harness.checkpoint.format.manifest import Manifest
from harness.config import images
from harness.config.parse import flatten, matches
from harness.config.schema import Config
from harness.data import tokenizers
from harness.data.loading.order import micro_batch_count
from harness.data.loading.source import DataSource
from harness.errors import Refusal, listing
from harness.init.sharding import ShardedModel
from harness.pretrained import conventions, heads, hub
from harness.reporting import history, summary
from harness.reporting.console import Console
from harness.reporting.loggers.base import RunInfo
from harness.runs import data_changes, run_folder
from harness.runs.run_folder import ResumePoint, RunSpec


class RunRecord:
    """Collects what manifests, loggers and the console say about a run, and checks its data against a resumed run's.

    Args:
        config: The run's config.
        template: The config from which `harness eval` starts. Its interpolations, such as `${data.root}`, are not
            resolved. It is None if the run's objects cannot be built from a config.
        run: The run's folder and launch details, or None for a Trainer that has none.
        model: The sharded model.
        console: Shows warnings.

    Attributes:
        has_folder: Whether the run has a folder.
        info: What the loggers are told about the run. It is None until `open` is called.
        classes: The class names of the training data, if it has any.
        preparation: How the run's datasets prepare their samples, such as the tokenizer or the image size. `admit` adds
            each dataset's entries.
    """

    def __init__(
        self,
        config: Config,
        template: dict[str, Any] | None,
        run: RunSpec | None,
        model: ShardedModel,
        console: Console,
    ) -> None:
        self._config, self._run, self._model, self._console = config, run, model, console
        self._world = model.engine.world
        self._fingerprints = data_changes.Fingerprints()  # Filled on rank 0 only.
        self.preparation: dict[str, Any] = {}
        self._template = credentials.redact_config(template)
        self._given = credentials.redact_config(run.given) if run else None
        self.has_folder = run is not None
        self._resume: ResumePoint | None = None
        self._scores_are_checked = False
        self.info: RunInfo | None = None
        self.classes: list[str] | None = None

    def resumed_from(self, resume: ResumePoint) -> None:
        """Collective. Record that the checkpoint `resume` is loaded. Refuse data that is not the checkpoint's."""
        resume.require_classes(self.classes)
        self._world.broadcast_from_main(lambda: self._check_fingerprints(resume, self._fingerprints))
        self._resume, self._scores_are_checked = resume, False

    def record_fingerprints(self, data: DataSource) -> None:
        """Collective. Record the fingerprints of `data`, which are sample counts and digests of the content.

        The data is refused if it has changed since the loaded checkpoint, unless a changed setting explains the change.
        """

        def on_main() -> None:
            if self._resume:
                self._check_fingerprints(self._resume, data.fingerprints)
            self._fingerprints |= data.fingerprints

        self._world.broadcast_from_main(on_main)

    def why_scores_differ(self, sets: list[DataSource]) -> list[str]:
        """Collective. Return the changes that make a score on `sets` incomparable with the loaded checkpoint's.

        Only the first call after a load reports changes. Later calls return an empty list.
        """
        resume = self._resume
        if resume is None or self._scores_are_checked:
            return []
        self._scores_are_checked = True
        names = [data.split.name for data in sets]
        return self._world.broadcast_from_main(
            lambda: data_changes.why_incomparable(resume.manifest, self._fingerprints, self._changes(), names)
        )

    def untried_changes(self, patterns: list[str], step: int, epoch: int) -> list[str]:
        """Return the changed settings that match the `patterns`, if `step` and `epoch` are the loaded checkpoint's.

        The result is empty for a script that has also changed the run's limit. A script that trains in stages does so
        when it is restarted, and passes through the stages that are finished already.
        """
        changes = self._changes()
        is_past_stage = not self._given and any(key.startswith("trainer.max_") for key in changes)
        loaded = self._resume.manifest["progress"] if self._resume else {}
        if (step, epoch) != (loaded.get("step"), loaded.get("epoch")) or is_past_stage:
            return []
        return [key for key in changes if matches(key, patterns)]

    def _changes(self) -> dict[str, tuple[Any, Any]]:
        """Return the settings that differ from the loaded checkpoint's, each with its old and its new value."""
        return self._resume.changes(self._config, self._world) if self._resume else {}

    def _check_fingerprints(self, resume: ResumePoint, fingerprints: data_changes.Fingerprints) -> None:
        """Refuse data that has changed since the checkpoint, unless a changed setting explains the change.

        `data.allow_change` permits any change. A change that is not refused gets a warning.
        """
        if not self._config.data.get("allow_change"):
            data_changes.require_explained(resume.manifest, fingerprints, resume.changes(self._config, self._world))
        for line in data_changes.changed_data(resume.manifest, fingerprints).values():
            self._console.warn(line)

    def record_classes(self, classes: list[str] | None) -> None:
        """Record the `classes` of the training data, and refuse them if the loaded checkpoint had others."""
        if self._resume:
            self._resume.require_classes(classes)
        self.classes = classes

    def admit(self, data: DataSource) -> list[str]:
        """Record how the dataset `data` prepares its samples, so that an export can prepare inputs in the same way.

        A new run's model also takes its padding token from the dataset.

        Returns:
            Notes for the user on any mismatch between the data and the model.
        """
        preparation = data.preparation
        tokenizer_name = getattr(getattr(data.dataset, "tokenizer", None), "name_or_path", None)
        if isinstance(tokenizer_name, str) and tokenizer_name:
            preparation = tokenizers.preparation(tokenizer_name) | preparation
        self.preparation.update(preparation | self.preparation)
        if "image" in preparation and data.split.name == "val":  # Exports take validation's image settings.
            self.preparation["image"] = preparation["image"]
        model = self._model.engine.model
        if self._resume:
            return conventions.check_preparation(preparation, model, self._config, self._resume.manifest)
        heads.set_pad_token(self._model.engine.tree, preparation.get("pad_token"))
        notes = [] if self._config.init.weights else heads.notes_on_classes(model, self.classes)
        return notes + conventions.check_preparation(preparation, model, self._config, None)

    def stored_setting(self, key: str) -> Any:
        """Return the loaded checkpoint's value of the dotted `key`, or None if no stored config is loaded."""
        stored = self._resume.manifest.get("config") if self._resume else None
        return flatten(migrate.explicit_settings(stored))[key] if stored else None

    def require_own_settings(self, given: frozenset[str], patterns: list[str]) -> None:
        """Refuse to continue training after `Trainer.load` if a setting would change merely because it was left out.

        A setting that the Trainer was not given has its default value, which may differ from the loaded run's value.

        Args:
            given: The dotted keys of the settings that the Trainer was given.
            patterns: Patterns for the keys of the settings to check.
        """
        lost = [
            f"{key}={old}"
            for key, (old, _) in self._changes().items()
            if matches(key, patterns) and not matches(key, [*given])
        ]
        # A command such as `harness train` restores the run's settings itself, so only a script's Trainer is refused.
        # `self._given`, which is not the argument `given`, is set only under a command.
        if lost and not self._given:
            raise Refusal(
                f"the loaded run has {listing(lost, 4)}, which this Trainer was not given.",
                "Pass the values that you want, or pass resume=... to the Trainer to keep the run's settings.",
            )

    @property
    def is_fork(self) -> bool:
        """Whether the job resumes from another folder's checkpoint, and changes any of its settings."""
        run, resume = self._run, self._resume
        return bool(run and resume and resume.path.resolve().parent != run.checkpoints.resolve() and self._changes())

    def digest(self, *others: Any) -> str:
        """Return a hash of the datasets' fingerprints, of the settings that can change a score, and of `others`."""
        config = run_folder.config_as_json(self._config)
        sections = [config[key] for key in ("data", "task", "model", "trainer", "precision")]
        return f"{seeding.derive(json.dumps([self._fingerprints, sections, others], sort_keys=True)):016x}"

    def open(self, step: int, monitor: str | None) -> RunInfo:
        """Collective. Choose the run's id, and prepare its folder for training. Return the description for loggers.

        Until this call, the checkpoints and the history that an earlier job left in the folder stay untouched.

        Args:
            step: The step at which training starts.
            monitor: The name of the monitored metric, if it is known.
        """
        run = self._run

        def on_main() -> tuple[str, bool]:
            if run and self._resume is None:
                history.require_no_earlier_run(run.folder)
            known_id = run_folder.continued_id(run, self._resume, self._config, self._world)
            if run and self._resume and known_id is None and self.is_fork:
                run_folder.require_own_mirror(run, self._resume, self._config)
            run_id = known_id or uuid.uuid4().hex[:16]
            if run:
                run_folder.prepare(run, run_id, self._resume, self._console.warn)
            return run_id, known_id is None

        run_id, is_new = self._world.broadcast_from_main(on_main)
        self.info = RunInfo(
            id=run_id,
            name=run.folder.name if run else run_id,
            folder=run.folder if run else None,
            config=run_folder.config_as_json(self._config),
            swept=run.swept if run else {},
            sweep=run.sweep if run else None,
            monitor=monitor or "val/loss",
            step=step,
            is_new=is_new,
        )
        return self.info

    def for_manifest(self) -> Manifest:
        """Return the entries about the run that go into each checkpoint's manifest."""
        optional = {
            "revisions": hub.commits,
            "preparation": self.preparation,
            "start": self._model.start,
            "data": self._fingerprints,
            "given": self._given,
            "template": self._template,
        }
        return {
            "config": run_folder.config_as_json(self._config),
            "classes": self.classes,
            "run_id": self.info and self.info.id,
            **{key: value for key, value in optional.items() if value},
        }

    def facts(self, step: int) -> dict[str, str]:
        """Return the console's lines about the job that is about to start at `step`, by label."""
        config, run, model, resume = self._config, self._run, self._model, self._resume
        sizes = config.trainer.batch_sizes.all
        batch_size, per_rank = ", then ".join(map(str, sizes)), math.ceil(max(sizes) / self._world.data_size)
        passes = micro_batch_count(per_rank, config.trainer.micro_batch_size)
        facts = summary.setup_lines(model.engine) | {
            "weights": f"resumed at step {step} from {resume.path}" if resume else model.origin,
            "lora": model.base and model.base.line,
            "images": images.library_of(config.model) and _images_line(self.preparation.get("image") or {}),
            "teacher": "\n".join(model.teachers),
            "batch": f"{batch_size} global: up to {math.ceil(per_rank / passes)} samples x {passes} pass(es) a rank",
            "folder": run and run.folder,
            "mirror": run and run_folder.mirror_url(config.checkpoint.mirror, run),
            "callbacks": ", ".join(config.callbacks),
            "changed": "; ".join(f"{key}: {old} -> {new}" for key, (old, new) in self._changes().items()),
        }
        return {label: str(text) for label, text in facts.items() if text}


def _images_line(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {round(value, 3) if isinstance(value, float) else value}" for key, value in settings.items()
    )
