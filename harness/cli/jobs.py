"""Runs one job of `train`, `eval`, `predict` or `verify`, from its composed config to its last line of output.

This code runs in the supervisor, the process that starts the ranks. `run` takes these steps:

1. For `train`, read the manifest of the checkpoint to resume from, if there is one.
2. Decide the config. A resumed run starts from its stored settings (`resuming.py`). The config is then resolved and
   checked (`settings.py`). This step comes before the slow import of torch, so that a bad config is refused at once.
   It imports torch only if it has to check the `_target_`s in a checkpoint that is not trusted.
3. Import torch, and everything that the config's `_target_`s name.
4. Lock the job's folder (`run_lock.py`), and start the ranks. Each rank runs a function from `harness.jobs`.

The ranks then verify and load the checkpoint; `runs/run_folder.py` describes that half of a resume.
"""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from harness.checkpoint import stored_settings, trust
from harness.checkpoint.remote import downloads
from harness.checkpoint.stored_settings import StoredSettings
from harness.cli import leftovers, project, resuming, settings
from harness.cli.hints import next_steps, short_path
from harness.cli.run_lock import JobRequest
from harness.compat import interpreter
from harness.config import secrets, targets
from harness.config.schema import Config, EvalConfig, PredictConfig
from harness.distributed import environment
from harness.engines import support
from harness.errors import HarnessError, Stopped
from harness.reporting.tables import format_metrics, format_number

# Whether this process has imported a job's code while the GPUs were visible. That code may have initialised CUDA, so
# the process can no longer fork ranks, either for that job or for a later job of the sweep.
_may_have_touched_cuda = False


class _Job(NamedTuple):
    """A job's checked settings.

    Attributes:
        config: The typed config.
        options: The further options of `eval` and `predict`.
        template: The config with its references to other keys kept. Checkpoints store it for a later `eval`.
        given: The settings as the user gave them. Checkpoints store them for a later resume; see `resuming.py`.
        notes: Notes for the user on how the config came about.
    """

    config: Config
    options: EvalConfig
    template: dict[str, Any]
    given: dict[str, Any]
    notes: list[str]


def run(request: JobRequest, quiet: bool = False) -> dict[str, Any]:
    """Run the job of `request`, and return its summary.

    A `quiet` job prints no notes and no result, because other jobs share the terminal.

    Raises:
        Refusal: The config, the folder or an input is bad.
        Stopped: A signal ended the job.
        HarnessError: The job failed.
    """
    global _may_have_touched_cuda
    if request.command == "train":
        request.checkpoint = _checkpoint_to_resume(request)
    job = _configure(request)
    with environment.gpus_hidden(job.config.launch.device == "cpu"):
        preload()
        from harness.distributed.launch import devices

        placement = devices.resolve_placement(job.config.launch)
        _may_have_touched_cuda |= placement.device_type == "cuda"
        with interpreter.holding_users_exit_handlers():
            dropped = leftovers.drop(request.composed, request.hydra, request.command in settings.STORED_CONFIG)
            if dropped.has_changed:
                job = _configure(request)
            check_targets(request.command, job.config)
            targets.check(getattr(job.options, "input", None), "input")
        notes = [*project.current().notes(request.hydra.runtime.choices), *dropped.notes, *job.notes]
        summary = _launch(request, job, placement.nproc, notes, quiet)
    if summary["status"] == "stopped":
        raise Stopped(summary["signal"])
    return summary


def _checkpoint_to_resume(request: JobRequest) -> StoredSettings | None:
    """Return the checkpoint whose settings a training job starts from, or None if it starts from its own config."""
    setting = partial(OmegaConf.select, request.composed, throw_on_resolution_failure=False)
    trust.trust_all(setting("trust") is True)
    resume, mirror = setting("resume"), setting("checkpoint.mirror")
    if mirror is None and any("checkpoint.mirror" in override for override in request.hydra.overrides.task):
        mirror = ""  # The user has turned the run's mirror off.
    resume, mirror = resume and str(resume), mirror and str(mirror)
    stored = stored_settings.find_for_resume(resume, request.folder, mirror, environment.was_restarted())
    is_new_in_a_sweep = resume == "auto" and request.sweep and not (stored or request.has_checkpoints)
    if is_new_in_a_sweep and (parent := request.parent_of_the_other_jobs()):
        # A sweep of forks is being continued or extended. Its new job must not be the only one to start from scratch.
        request.composed.resume = parent
        return _checkpoint_to_resume(request)
    if not stored and resume not in (None, "auto") and not setting("model._target_"):
        # The config was to come from the checkpoint. Report why there is none, and not that the config is incomplete.
        downloads.manifest_at(resume, "latest")
    return stored


def _configure(request: JobRequest) -> _Job:
    """Decide, resolve and check the job's config. Also record the config in `request.effective`."""
    command, stored = request.command, request.checkpoint
    secrets.remember_secrets(request.composed)
    if stored and command == "train":
        effective = resuming.of_a_resumed_run(request.composed, request.hydra, stored)
    else:
        effective = resuming.of_a_fresh_run(request.composed, request.hydra)
    request.effective = effective.config
    values, template = settings.resolve(effective.config)
    if stored:
        secrets.require_present(values, settings.used_by(command))
    if stored and not trust.is_trusted(stored.manifest):
        with environment.gpus_hidden(values["launch"]["device"] == "cpu"):
            preload()  # The check imports the user's code, which must come after the harness's own imports.
            with interpreter.holding_users_exit_handlers():
                stored.require_known(values, settings.used_by(command), resuming.named_now(request.hydra))
    config, options = settings.typed(command, values)
    return _Job(config, options, template | {"choices": effective.choices}, effective.given(template), effective.notes)


def _launch(request: JobRequest, job: _Job, nproc: int, notes: list[str], quiet: bool) -> dict[str, Any]:
    """Lock the job's folder, run `nproc` ranks, and return the summary. Under torchrun, every supervisor calls this."""
    from harness.distributed.launch import cluster, run
    from harness.jobs.spec import JobSpec
    from harness.runs.run_folder import RunSpec

    config = job.config
    with cluster.connect(nproc, config.launch.timeout_s) as group, contextlib.ExitStack() as lock:
        ranks = group.local_ranks
        # This refuses an engine whose group sizes do not divide the number of ranks.
        support.shard_group_size(config.engine, ranks.size, ranks.local_size)

        def lock_folder() -> tuple[Path, bool]:
            # When torchrun restarts the script, Hydra names a new folder with a new time stamp. torchrun's store
            # outlives the restart, so the job gets its first folder back from the store.
            request.folder, is_remembered = group.remembered("folder", request.folder)
            restarted = is_remembered or environment.was_restarted()
            lock.enter_context(request.locked_folder(config, restarted))
            return request.folder, restarted

        def record_failure(error: HarnessError, step: int | None) -> None:
            if ranks.first_local_rank == 0:
                request.record_failure(error, step)

        hydras_folder = request.folder
        request.folder, restarted = group.broadcast_from_main(lock_folder)
        if hydras_folder != request.folder:
            discard_if_empty(hydras_folder)
        sets_launch_keys = config.launch.max_restarts or config.launch.nproc not in (None, ranks.local_size)
        if group.joined and group.is_main and sets_launch_keys:
            print("note: launch.nproc and launch.max_restarts have no effect under torchrun or srun", flush=True)
        if group.is_main and not quiet:
            for note in notes + request.notes_on_resume(config.resume):
                print(f"note: {note}", flush=True)
        run_spec = RunSpec(
            request.folder,
            job.template,
            request.swept,
            request.sweep,
            restarted,
            quiet,
            is_locked=True,
            given=job.given,
            config_hash=request.config_hash,
        )
        summary = run.run(
            _rank_function(request.command, JobSpec(config, run_spec), job.options),
            group,
            config.launch,
            request.folder / "logs",
            offloads=config.engine.cpu_offload,
            may_fork=not _may_have_touched_cuda,
            on_failure=record_failure,
        )[0]
        if group.is_main:
            request.record_config()
    if group.is_main and not quiet:
        with contextlib.suppress(OSError):  # After SIGHUP there is no terminal.
            _print_outcome(request, summary, job.options)
    return summary


@cache
def preload() -> None:
    """Import torch and the trainer in the process that will fork the ranks, so that the ranks start at once."""
    if os.getcwd() not in sys.path:  # A job that submitit starts has not passed through `composition.run`.
        sys.path.append(os.getcwd())
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        # With huge pages, a large CPU tensor, such as a checkpoint's host copy, takes one page fault per 2 MB.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with interpreter.long_lived_imports():
        import torch

        import harness.distributed.launch.run
        import harness.jobs.train  # noqa: F401

    torch.set_num_threads(1)  # Keep the user's imports from starting a thread pool, which would hang the forked ranks.


def check_targets(command: str, config: Config) -> None:
    """Import the engine and the `_target_`s of `config` that `command` uses. Refuse a target that cannot be called.

    Call `preload` first. Forked ranks inherit these imports.
    """
    from harness.engines import registry
    from harness.training.trainer_args import check_optimizing

    if config.engine.name != "auto":
        registry.on_demand_class(config.engine)
    for key in settings.needed_targets(command, config):
        if key != "optimizer":
            targets.check(settings.spec_at(config, key), key)
    if command not in settings.STORED_CONFIG:
        check_optimizing(config)
    if command in ("train", "eval"):
        for key in ("val_sets", "test"):
            targets.check(config.data.get(key), f"data.{key}")
    if command == "train":
        targets.check(config.callbacks, "callbacks")
        targets.check(config.loggers, "loggers")
    collate = config.data.get("collate")
    targets.check({"_target_": collate, "_partial_": True} if isinstance(collate, str) else collate, "data.collate")


def discard_if_empty(folder: Path) -> None:
    """Remove a `folder` that Hydra made and the job never used."""
    with contextlib.suppress(OSError):
        folder.rmdir()


def _rank_function(command: str, spec: Any, options: EvalConfig) -> Callable[[], dict[str, Any]]:
    """Return the function that each rank runs for a command and its `JobSpec`."""
    from harness.jobs import evaluate, predict, train, verify

    if isinstance(options, PredictConfig):
        return partial(predict.predict, spec, options)
    if command == "eval":
        return partial(evaluate.evaluate, spec, options)
    return partial(train.train if command == "train" else verify.verify, spec)


def _print_outcome(request: JobRequest, summary: dict[str, Any], options: EvalConfig) -> None:
    """Print the job's last lines: its result, and what the user may want to run next."""
    folder, step, best = request.folder, summary.get("step"), summary.get("best")
    if request.command == "eval":
        print(format_metrics(summary["metrics"]))
        print(f"written    {short_path(folder / 'summary.json')}", options.predictions or "")
    elif request.command == "predict":
        print(f"written    predictions for {summary['samples']:,} sample(s) to {options.predictions}")
    elif summary["status"] == "stopped":
        state = f"saved at step {step}" if step else "stopped before the first step"
        where = "" if request.config_hash else shlex.quote(f"hydra.run.dir={short_path(folder)}") + " "
        print(f"{state}. To go on, add: {where}resume=auto")
    elif best and best["value"] is None:
        print(f"finished   step {step}")
    elif best:
        print(f"finished   step {step}; best {best['metric']} {format_number(best['value'])} at step {best['step']}")
        if not request.config_hash:
            print(next_steps(folder, folder))
    sys.stdout.flush()
