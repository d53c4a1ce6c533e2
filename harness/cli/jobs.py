"""One job, from its composed config to its last lines on the terminal."""

import contextlib
import copy
import os
import re
import shlex
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from harness.checkpoint import stored_settings, trust
from harness.checkpoint.stored_settings import Stored
from harness.cli import leftovers, project, resuming, settings
from harness.cli.claims import Request, claimed
from harness.cli.project import shown
from harness.compat import interpreter
from harness.config import secrets, targets
from harness.config.schema import Config, EvalConfig, PredictConfig
from harness.distributed import environment
from harness.engines import support
from harness.errors import HarnessError, Stopped
from harness.reporting.tables import as_text, metrics_line, number

_may_have_touched_cuda = False  # through the imports of an earlier job of the sweep; such a process cannot fork


def run(request: Request, quiet: bool = False) -> dict[str, Any]:
    """Returns the summary. Everything that can be refused without torch is refused before torch is imported."""
    composed = request.composed
    if request.command == "train":
        request.checkpoint = _resumed_checkpoint(request)
    job = _settle(request, composed)
    with environment.gpus_hidden(job.config.launch.device == "cpu"):
        return _run(request, composed, job, quiet)


class _Job(NamedTuple):
    config: Config
    options: EvalConfig
    template: dict[str, Any]
    given: dict[str, Any]  # for a later resume
    notes: list[str]


def _resumed_checkpoint(request: Request) -> Stored | None:
    """A sweep's job needs nothing from its own folder, whose name says that the config is the same."""
    keys = ("resume", "checkpoint.mirror", "trust")
    resume, mirror, is_trusting = (
        OmegaConf.select(request.composed, key, throw_on_resolution_failure=False) for key in keys
    )
    trust.trust_all(is_trusting is True)
    folder, restarted = None if request.identity else request.folder, environment.was_restarted()
    return stored_settings.to_resume(resume and str(resume), folder, mirror and str(mirror), restarted)


def _settle(request: Request, composed: DictConfig) -> _Job:
    """From the config that Hydra has composed, and the checkpoint's if there is one. It sets `request.composed`."""
    secrets.remember_those_of(composed)
    stored, hydra = request.checkpoint, request.hydra
    if stored and request.command == "train":
        settled = resuming.of_a_resumed_run(composed, hydra, stored)
    else:
        settled = resuming.of_a_fresh_run(copy.deepcopy(composed), hydra)
    request.composed = settled.config
    values, template = settings.resolve(settled.config)
    if stored and trust.is_trusted(stored.manifest):
        secrets.require_present(values, settings.used_by(request.command))
    elif stored:
        with environment.gpus_hidden(values["launch"]["device"] == "cpu"):
            preload()  # as the check imports the user's code
            with interpreter.holding_users_exit_handlers():
                stored.require_fit_for_use(values, settings.used_by(request.command), resuming.named_now(hydra))
    config, options = settings.typed(request.command, values)
    return _Job(config, options, template | {"choices": settled.choices}, settled.record(template), settled.notes)


def _run(request: Request, composed: DictConfig, job: _Job, quiet: bool) -> dict[str, Any]:
    global _may_have_touched_cuda
    preload()
    from harness.distributed.launch import cluster, devices, run
    from harness.jobs.spec import JobSpec
    from harness.training.run_folder import RunSpec

    restarted, placement = environment.was_restarted(), devices.place(job.config.launch)
    _may_have_touched_cuda = _may_have_touched_cuda or placement.device_type == "cuda"
    with interpreter.holding_users_exit_handlers():
        is_stored = request.command in settings.STORED_CONFIG
        dropped = leftovers.drop(composed, request.hydra, is_stored, request.swept or ())
        config, options, template, given, own_notes = _settle(request, composed) if dropped.has_changed else job
        prepare_process(request.command, config)
        targets.check(getattr(options, "input", None), "input")
    with cluster.connect(placement.nproc, config.launch.timeout_s) as group, contextlib.ExitStack() as stack:
        share = group.share
        support.shard_group_size(config.engine, share.size, share.local_size)

        def claim() -> tuple[Path, bool]:
            # torchrun starts the script anew, under a new time stamp, but its store remembers the first folder.
            request.folder, again = group.remembered("folder", request.folder)
            stack.enter_context(claimed(request, config, restarted or again))
            return request.folder, restarted or again

        def record_failure(error: HarnessError, step: int | None) -> None:
            if share.first_local_rank == 0:
                request.record_failure(error, step)

        own = request.folder
        request.folder, restarted = group.broadcast_from_main(claim)
        if own != request.folder:
            discard_if_empty(own)
        ignored = config.launch.max_restarts or config.launch.nproc not in (None, share.local_size)
        if group.joined and group.is_main and ignored:
            print("note: launch.nproc and launch.max_restarts have no effect under torchrun or srun", flush=True)
        notes = [
            *project.current().notes(request.hydra.runtime.choices),
            *dropped.notes,
            *own_notes,
            *request.notes_on_resume(config.resume),
        ]
        for note in notes if group.is_main and not quiet else ():
            print(f"note: {note}", flush=True)
        place = RunSpec(
            request.folder,
            template,
            request.swept or {},
            request.sweep,
            restarted,
            quiet,
            True,
            given,
            request.identity,
        )
        content = run.run(
            _function(request.command, JobSpec(config, place), options),
            group,
            config.launch,
            request.folder / "logs",
            offloads=config.engine.cpu_offload,
            may_fork=not _may_have_touched_cuda,
            on_failure=record_failure,
        )[0]
        if group.is_main:
            request.record()
    if group.is_main and not quiet:
        with contextlib.suppress(OSError):  # after SIGHUP there is no terminal
            _conclude(request, content, options)
    if content["status"] == "stopped":
        raise Stopped(content["signal"])
    return content


def prepare_process(command: str, config: Config) -> None:
    """Import all that the ranks need, once, so that forked ranks start at once; and check the targets."""
    preload()
    from harness.engines import registry
    from harness.training.recipe import check_optimizing

    if config.engine.name != "auto":
        registry.on_demand_class(config.engine)
    for key in (key for key in settings.needed_targets(command, config) if key != "optimizer"):
        targets.check(settings.spec_at(config, key), key)
    if command not in settings.STORED_CONFIG:
        check_optimizing(config)
    for key in ("val_sets", "test") if command in ("train", "eval") else ():
        targets.check(config.data.get(key), f"data.{key}")
    for key in ("callbacks", "loggers") if command == "train" else ():
        targets.check(getattr(config, key), key)
    collate = config.data.get("collate")
    targets.check({"_target_": collate, "_partial_": True} if isinstance(collate, str) else collate, "data.collate")


@cache
def preload() -> None:
    """Import torch and the trainer, once, in the process that will fork the ranks."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if sys.platform == "linux":  # large CPU tensors, such as a checkpoint's copy, then fault in 2 MB at a time
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", str(int(Path("/sys/kernel/mm/transparent_hugepage").exists())))
    with interpreter.importing_for_good():
        import torch

        import harness.distributed.launch.run
        import harness.jobs.train  # noqa: F401

    torch.set_num_threads(1)  # a thread pool that users' imports start would hang the forked ranks


def plan(composed: DictConfig) -> None:
    """Print the estimate of `harness plan`."""
    settings.typed("plan", settings.resolve(composed)[0])  # refuses what it can before torch is imported
    preload()
    dropped = leftovers.drop(composed, HydraConfig.get())
    for note in [*project.current().notes(HydraConfig.get().runtime.choices), *dropped.notes]:
        print(f"note: {note}")
    config, _ = settings.typed("plan", settings.resolve(composed)[0])
    prepare_process("plan", config)

    from harness.distributed.failure import MEMORY_ADVICE
    from harness.jobs.plan import estimate
    from harness.training.footprint import room_in

    found, card = estimate(config), config.plan.memory_gib
    engine = found.engine.name + (
        "" if found.engine.sharding == config.engine.sharding else f" with {found.engine.sharding}"
    )
    print(f"{found.parameters:,} parameters on {config.plan.world_size} rank(s), {engine}, {found.precision}")
    print(f"each rank runs {found.accumulation} micro-batch(es) of {found.micro_batch} sample(s) a step\n")
    sizes = found.memory | {"peak": found.peak} | found.host_memory
    print(as_text(["at one rank's peak", "GiB"], [[name, number(size / 2**30)] for name, size in sizes.items()]))
    print(f"\neach rank sends {number(found.traffic / 2**30)} GiB a step, and receives as much")
    fits = found.peak <= room_in(card * 2**30, on_gpu=True)
    print(f"{'fits' if fits else 'does not fit'} a card of {card:g} GiB, allowing 10% and 2 GiB for what is left out:")
    print("the CUDA context, NCCL's buffers, kernel workspaces and fragmentation. Compilation is not modelled.")
    if not fits:
        print(MEMORY_ADVICE)


def command_line(command: str) -> str:
    """How this user would type the command."""
    program = Path(sys.argv[0])
    if program.name in ("train.py", "eval.py") and command in ("train", "eval"):
        return f"{_typed_as('python')} {shlex.quote(str(program.with_name(command + '.py')))}"
    return f"{_typed_as('harness')} {command}"


def _typed_as(name: str) -> str:
    """A program of this environment, by its path unless the environment is activated."""
    path = Path(sys.executable).with_name(name)
    if str(path.parent) in os.environ.get("PATH", "").split(os.pathsep) or not path.exists():
        return name
    return shlex.quote(shown(path))


def quoted(text: str) -> str:
    """The text as one value in Hydra's override grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda it: it[1] * 2 + (it[2] and r"\'"), text.replace("${", r"\${")) + "'"


def next_steps(run: Path, logs: Path) -> str:
    """The commands that evaluate a run and show its curves."""
    path = shown(run)
    checkpoint = shlex.quote("checkpoint=" + (path if re.fullmatch(r"[\w/.+-]+", path, re.ASCII) else quoted(path)))
    return (
        f"evaluate   {command_line('eval')} {checkpoint} which=best\n"
        f"curves     {_typed_as('tensorboard')} --logdir {shlex.quote(shown(logs))}"
    )


def discard_if_empty(folder: Path) -> None:
    """Remove a folder that Hydra made and the job never used."""
    with contextlib.suppress(OSError):
        folder.rmdir()


def _function(command: str, job: Any, options: EvalConfig) -> Callable[[], dict[str, Any]]:
    from harness.jobs import evaluate, predict, train, verify

    if isinstance(options, PredictConfig):
        return partial(predict.predict, job, options)
    if command == "eval":
        return partial(evaluate.evaluate, job, options)
    return partial(train.train if command == "train" else verify.verify, job)


def _conclude(request: Request, content: dict[str, Any], options: EvalConfig) -> None:
    folder, best = request.folder, content.get("best")
    if request.command == "eval":
        print(
            f"{metrics_line(content['metrics'])}\nwritten    {shown(folder / 'summary.json')}",
            options.predictions or "",
        )
    elif request.command == "predict":
        print(f"written    {content['samples']:,} prediction(s) to {options.predictions}")
    elif content["status"] == "stopped":
        again = shlex.quote(f"hydra.run.dir={shown(folder)}") + " " if request.identity is None else ""
        state = f"saved at step {content['step']}" if content["step"] else "stopped before the first step"
        print(f"{state}. To go on, add: {again}resume=auto")
    elif best and best["value"] is None:
        print(f"finished   step {content['step']}")
    elif best:
        print(
            f"finished   step {content['step']}; best {best['metric']} {number(best['value'])} at step {best['step']}"
        )
        if request.identity is None:
            print(next_steps(folder, folder))
    sys.stdout.flush()
