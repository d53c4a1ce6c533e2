"""What is on record about a run: its identity, where it came from, and the config that its checkpoints store."""

from typing import Any

from harness import credentials
from harness.checkpoint import hub
from harness.checkpoint.manifest import Manifest
from harness.config import images
from harness.config.parse import matches
from harness.config.schema import Config
from harness.data import tokenizers
from harness.data.loading.order import micro_batch_count
from harness.data.loading.source import DataSource, val_batch_size
from harness.engines.base import Engine
from harness.errors import Refusal, listing
from harness.init import heads
from harness.init.sharding import ShardedModel
from harness.reporting import history, summary
from harness.reporting.console import Console
from harness.reporting.loggers.base import RunInfo
from harness.training import changes, conventions, run_folder
from harness.training.progress import Progress
from harness.training.recipe import Recipe
from harness.training.run_folder import Resume, RunSpec


class RunRecord:
    """`config` is the recipe's, with what the data has settled. `origin` says where fresh weights came from."""

    def __init__(
        self, recipe: Recipe, config: Config, run: RunSpec | None, model: ShardedModel, origin: str, console: Console
    ) -> None:
        self._console, self._fingerprints = console, changes.Fingerprints()
        self._model, engine = model, model.engine
        self._preparation: dict[str, Any] = {}
        self._config, self._run, self._engine, self._origin = config, run, engine, origin
        self._template = credentials.scrubbed_config(_template(recipe, config, run, engine))
        self._given = credentials.scrubbed_config(run.given) if run else None
        self.has_folder = run is not None
        self._resume: Resume | None = None
        self._scores_are_checked = False  # against that checkpoint's
        self.info: RunInfo | None = None  # once it is open
        self.classes: list[str] | None = None

    def resumed_from(self, resume: Resume) -> None:
        """Collective. Note the checkpoint that is loaded, and check it against the data."""
        resume.require_classes(self.classes)
        self._engine.world.broadcast_from_main(lambda: self._compare(resume, self._fingerprints))
        self._resume, self._scores_are_checked = resume, False

    def uses(self, data: DataSource) -> None:
        """Collective. Take the fingerprint of one of the run's datasets, and refuse a change that nobody has named."""

        def on_main() -> None:
            if self._resume:
                self._compare(self._resume, data.fingerprints)
            self._fingerprints |= data.fingerprints

        self._engine.world.broadcast_from_main(on_main)

    def why_scores_differ(self, sets: list[DataSource]) -> list[str]:
        """Collective. What keeps a score from these sets from comparing with the checkpoint's. It is told only once."""
        resume, is_checked, self._scores_are_checked = self._resume, self._scores_are_checked, True
        if resume is None or is_checked:
            return []
        keys, names = resume.changes(self._config, self._engine.world), [it.split.name for it in sets]
        return self._engine.world.broadcast_from_main(
            lambda: changes.why_incomparable(resume.manifest, self._fingerprints, keys, names)
        )

    def _compare(self, resume: Resume, fingerprints: changes.Fingerprints) -> None:
        if not self._config.data.get("allow_change"):
            changes.require_named(resume.manifest, fingerprints, resume.changes(self._config, self._engine.world))
        for line in changes.changed_data(resume.manifest, fingerprints).values():
            self._console.warn(line)

    def trains_on(self, classes: list[str] | None) -> None:
        """Note the training data's classes, and check them against the checkpoint."""
        if self._resume:
            self._resume.require_classes(classes)
        self.classes = classes

    def admit(self, data: DataSource) -> list[str]:
        """Note how a dataset prepares its samples, which an export has to match. Returns notes."""
        own = own if isinstance(own := getattr(data.dataset, "preparation", None), dict) else {}
        if isinstance(name := getattr(getattr(data.dataset, "tokenizer", None), "name_or_path", None), str) and name:
            own = tokenizers.preparation(name) | own
        self._preparation = own | self._preparation
        if "image" in own and data.split.name == "val":  # a model is served as it was validated
            self._preparation["image"] = own["image"]
        notes = []
        if not self._resume:
            heads.follow_padding(self._engine.model, own.get("pad_token"))
            notes = [] if self._config.init.weights else heads.notes_on_classes(self._engine.model, self.classes)
        return notes + conventions.notes_on(
            own, self._engine.model, self._config, self._resume.manifest if self._resume else None
        )

    def require_own_settings(self, given: frozenset[str], patterns: list[str]) -> None:
        """Refuse to train on from a loaded checkpoint, if one of these settings would change by being left out."""
        changed = self._resume.changes(self._config, self._engine.world) if self._resume else {}
        lost = {key: old for key, (old, _) in changed.items() if matches(key, patterns) and not matches(key, [*given])}
        if lost and not (self._run and self._run.given):
            settings = listing((f"{key}={old}" for key, old in lost.items()), 4)
            raise Refusal(
                f"the loaded run has {settings}, which this Trainer was not given.",
                "Pass the values that you want; or pass resume=... to the Trainer, which takes the run's over.",
            )

    @property
    def has_new_settings(self) -> bool:
        """Whether the config differs from that of the checkpoint which the run goes on from."""
        changed = self._resume.changes(self._config, self._engine.world) if self._resume else {}
        return any(key.startswith(("data.", "task.", "model.", "trainer.", "precision.")) for key in changed)

    def open(self, progress: Progress, console: Console) -> RunInfo:
        """Collective. Ready the run's folder. Until this call, nothing that an earlier job left there has changed."""
        run, world = self._run, self._engine.world

        def on_main() -> tuple[str, bool]:
            if run and self._resume is None:
                history.require_no_earlier_run(run.folder)
            identity = run_folder.identify(run, self._resume, self._config, world)
            if run:
                run_folder.make_ready(run, self._resume, console.warn)
            return identity

        run_id, is_new = world.broadcast_from_main(on_main)
        self.info = RunInfo(
            id=run_id,
            name=run.folder.name if run else run_id,
            folder=run.folder if run else None,
            config=run_folder.json_values(self._config),
            swept=run.swept if run else {},
            sweep=run.sweep if run else None,
            monitor=progress.monitor or "val/loss",
            step=progress.step,
            is_new=is_new,
        )
        return self.info

    def for_manifest(self) -> Manifest:
        """What each checkpoint says about the run."""
        content = {"config": run_folder.json_values(self._config), "classes": self.classes}
        content |= {
            key: it
            for key, it in (
                ("revisions", hub.commits),
                ("preparation", self._preparation),
                ("start", self._model.start),
                ("data", self._fingerprints),
                ("given", self._given),
            )
            if it
        }
        return (
            content | {"run_id": self.info and self.info.id} | ({"template": self._template} if self._template else {})
        )

    def facts(self, step: int) -> dict[str, str]:
        """The lines that say what is about to run."""
        trainer, world, resume = self._config.trainer, self._engine.world, self._resume
        share = -(-trainer.batch_size // world.data_size)
        passes = micro_batch_count(share, trainer.micro_batch_size)
        changed = resume.changes(self._config, world) if resume else {}
        facts = summary.setup_lines(self._engine) | {
            "weights": f"resumed at step {step} from {resume.path}" if resume else self._origin,
            "lora": self._model.base.line if self._model.base else "",
            "images": _images_line(self._preparation.get("image")) if images.library_of(self._config.model) else "",
            "teacher": "\n".join(self._model.teachers),
            "batch": f"{trainer.batch_size} global: up to {-(-share // passes)} samples x {passes} pass(es) a rank",
            "folder": str(self._run.folder) if self._run else "",
            "mirror": (run_folder.mirror_url(self._config, self._run) or "") if self._run else "",
            "callbacks": ", ".join(self._config.callbacks),
            "changed": "; ".join(f"{key}: {old} -> {new}" for key, (old, new) in changed.items()),
        }
        return {name: text for name, text in facts.items() if text}


def _images_line(settings: dict[str, Any] | None) -> str:
    return ", ".join(f"{key} {round(it, 3) if isinstance(it, float) else it}" for key, it in (settings or {}).items())


def _template(recipe: Recipe, config: Config, run: RunSpec | None, engine: Engine) -> dict[str, Any] | None:
    """The config for eval.py, with the values that `auto` took, so that it gives the logged numbers on any machine."""
    template = run.template if run else None
    if template is None and recipe.is_all_specs:
        template = run_folder.json_values(recipe.config) | {"choices": {}}
    if template is None:
        return None
    model, task = template["model"], template["task"]
    chosen = {"micro_batch_size": config.trainer.micro_batch_size, "auto_micro_batch": False}
    return template | {
        "model": model | {key: config.model[key] for key in model if recipe.config.model[key] == "auto"},
        "task": task | {key: it for key, it in config.task.items() if it != recipe.config.task[key]},
        "precision": template["precision"] | {"name": engine.precision.name},
        "engine": template["engine"] | {"name": config.engine.name, "sharding": config.engine.sharding},
        "trainer": template["trainer"] | chosen | {"val_batch_size": val_batch_size(config, engine.world)},
    }
