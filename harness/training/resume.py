"""Finding the checkpoint that a run goes on from, and readying the run's folder for it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.checkpoint import folder, shared
from harness.checkpoint.manifest import Damaged, Manifest
from harness.config.parse import differences
from harness.config.schema import Config
from harness.distributed.world import World
from harness.errors import Refusal, listing
from harness.pulse import phase
from harness.reporting import history
from harness.training.job import JobSpec


@dataclass
class Resume:
    path: Path
    manifest: Manifest

    def changes(self, config: Config, world: World) -> list[str]:
        stored = self.manifest.get("config", {})
        changed = differences(stored, dataclasses.asdict(config)) if stored else {}
        if self.manifest["world_size"] != world.size:
            changed["ranks"] = (self.manifest["world_size"], world.size)
        hidden = ("resume", "launch.nproc")
        return [f"{key}: {old} -> {new}" for key, (old, new) in changed.items() if key not in hidden]


def find(job: JobSpec, world: World, warn: Callable[[str], None]) -> Resume | None:
    """Collective. After a restart, the folder's own checkpoints come first, whatever `resume` says."""
    wanted = job.config.resume
    own = world.broadcast_from_main(lambda: _own_checkpoints(job.folder / "checkpoints"))
    check = partial(shared.verify, world=world)
    with phase("load"):
        if own and (wanted == "auto" or job.restarted or world.attempt):
            try:
                return Resume(*folder.first_sound(own, check, warn))
            except Damaged as error:
                warn(f"{error.cause} This folder has no sound checkpoint to go on from.")
        if wanted in (None, "auto"):
            return None
        return Resume(
            *folder.first_sound(world.broadcast_from_main(lambda: folder.candidates(Path(str(wanted)))), check, warn)
        )


def require_same_classes(resume: Resume, classes: list[str] | None) -> None:
    stored = resume.manifest.get("classes")
    if stored and classes and stored != classes:
        raise Refusal(
            f"the checkpoint was trained on the classes {listing(stored)}, but the data now has {listing(classes)}.",
            "To fine-tune on other classes, use init.weights instead of resume.",
        )


def ready_folder(run: Path, resume: Resume | None, warn: Callable[[str], None]) -> None:
    """On rank 0. Leave the folder as it was, or would have been, at the checkpoint's step."""
    checkpoints, step = run / "checkpoints", resume.manifest["progress"]["step"] if resume else 0
    foreign = resume is not None and resume.path.resolve() != folder.path_of(checkpoints, step).resolve()
    source = resume.path.resolve() if resume else run
    if moved := folder.set_aside_after(checkpoints, -1 if foreign else step):
        warn(f"the checkpoints that this run replaces are kept as {listing(path.name for path in moved)}")
    if resume and foreign:
        folder.adopt(source, checkpoints)
        history.copy(source.parent.parent, run)
    if resume and (best_step := resume.manifest["progress"]["best_step"]) not in (None, step):
        best = folder.find_best(source.parent, resume.manifest)
        if best is None:
            warn(f"the best checkpoint so far, of step {best_step}, is gone. There is no best until it is beaten.")
        else:
            folder.adopt(best, checkpoints)
    validated = resume is not None and resume.manifest["progress"]["validated_step"] == step
    history.rewind(run, step, validated)


def _own_checkpoints(checkpoints: Path) -> list[Path]:
    folder.tidy(checkpoints)
    return list(folder.by_step(checkpoints).values())
