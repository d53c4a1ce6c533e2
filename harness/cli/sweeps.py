"""Sweeps on top of Hydra's: jobs matched by their config, failures that cost one job, and a ranked table."""

import contextlib
import hashlib
import json
import math
import os
import re
import signal
import time
import uuid
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from harness import credentials
from harness.checkpoint.stored_settings import Stored
from harness.cli import jobs
from harness.cli.claims import Request
from harness.cli.exits import show
from harness.cli.image_defaults import as_first_released
from harness.cli.pool import Pool
from harness.cli.project import shown
from harness.config import secrets
from harness.config.parse import added_settings, flatten, matches
from harness.config.schema import Config
from harness.distributed import environment, signals
from harness.errors import HarnessError, Stopped
from harness.files import replacing, write_json
from harness.reporting import summary, sweep

# The environment carries this call's token, folder and swept keys, as it reaches jobs that submitit starts too.
_CALL = "HARNESS_SWEEP"
_REQUEUE_PATIENCE_S = 60.0
_OUTCOME = Path(".hydra", "outcome.json")

_pool: Pool | None = None


class Announce(Callback):
    """Hydra calls this before the first job of a sweep."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Note the sweep's folder and swept keys for its jobs, and print the folder."""
        params = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
        parsed = OverridesParser.create().parse_overrides([*params, *config.hydra.overrides.task])
        keys = list(dict.fromkeys(it.key_or_group for it in parsed if it.is_sweep_override()))
        folder = os.path.abspath(config.hydra.sweep.dir)
        direction = str(config.hydra.sweeper.get("direction")).rpartition(".")[2]  # Optuna's is an enum
        os.environ[_CALL] = json.dumps(
            {"token": uuid.uuid4().hex, "folder": folder, "keys": keys, "direction": direction}
        )
        print(f"sweep      {shown(Path(folder))}", flush=True)


def begin() -> None:
    """Forget any earlier call's sweep, and tell Hydra how to name a job's folder."""
    os.environ.pop(_CALL, None)
    signals.received.clear()
    OmegaConf.register_new_resolver("job_folder", _job_folder, replace=True)


def dispatch(command: str, composed: DictConfig, checkpoint: Stored | None) -> Any:
    """Hydra's task function. Returns the best value of the monitored metric, for sweepers."""
    hydra = HydraConfig.get()
    request = Request(command, composed, hydra, Path(hydra.runtime.output_dir), checkpoint)
    if hydra.mode != RunMode.MULTIRUN:
        try:
            return _score(jobs.run(request))
        finally:
            jobs.discard_if_empty(request.folder)
    request.identity, request.swept = _identity(composed), _swept(composed, hydra)
    _scrub(Path(_call()["folder"], "multirun.yaml"))
    request.sweep = Path(_call()["folder"]).name
    name = f"job {hydra.job.num + 1}: " + " ".join(f"{key}={value}" for key, value in request.swept.items())
    known = summary.read(request.folder)
    same = sweep.read_job(request.folder).get("identity") == request.identity
    if same and known.get("status") == "finished" and (composed.resume == "auto" or _outcome(request.folder) == 0):
        print(f"{name} is finished already", flush=True)
        _record_outcome(request.folder, 0)
        return _score(known)
    at_once = composed.launch.get("jobs")
    if isinstance(at_once, int) and at_once > 1 and "SUBMITIT_EXECUTOR" not in os.environ:
        return _start_in_pool(request, name, at_once)
    print(f"\n{name}", flush=True)
    return _run_job(request, quiet=False)


def has_results() -> bool:
    """Whether this call was a sweep that ran or skipped any job."""
    return _CALL in os.environ and bool(_own_runs())


def finish() -> int:
    """Wait for the last jobs and print the table. Returns the exit status."""
    global _pool
    pool, _pool = _pool, None
    if pool is not None:
        pool.close()
    if not has_results():
        return 0
    statuses = _own_runs()
    runs = sweep.rank([folder for folder in statuses if summary.read(folder)])
    if runs and any(run.best or run.summary["status"] == "failed" for run in runs):
        print("\n" + report(runs, Path(_call()["folder"])))
    return 0 if not any(statuses.values()) else 2 if set(statuses.values()) == {2} else 1


def report(runs: list[sweep.Run], folder: Path) -> str:
    """The ranked table, and the commands that evaluate its winner."""
    winner = runs[0].best.get("value") is not None
    return sweep.as_report(runs) + (f"\n\n{jobs.next_steps(runs[0].folder, folder)}" if winner else "")


def _run_job(request: Request, quiet: bool) -> float:
    _record_outcome(request.folder, 1)  # a failure, which stays on record if this process is killed
    try:
        content = jobs.run(request, quiet)
    except Stopped as stop:
        if any(map(environment.will_be_requeued, signals.received)):
            signal.raise_signal(signal.SIGUSR2)  # now that the checkpoint is safe, submitit's handler requeues
            # That returns only in tasks other than the first. If they exited now, with a status that is not 0, Slurm
            # might end the first before it has requeued the job. The requeue ends them instead.
            time.sleep(_REQUEUE_PATIENCE_S if os.environ["SUBMITIT_EXECUTOR"] == "slurm" else 0)
        raise SystemExit(show(stop)) from None  # Hydra would catch an Exception, and start the next job
    except HarnessError as error:
        if not (request.has_checkpoints or summary.read(request.folder).get("status") == "running"):
            request.record_failure(error)
        _record_outcome(request.folder, show(error))
        return _score({})
    _record_outcome(request.folder, 0)
    if signals.received and "SUBMITIT_EXECUTOR" not in os.environ:  # too late for this job, not for the next
        raise SystemExit(show(Stopped(min(signals.received))))
    return _score(content)


def _scrub(path: Path) -> None:
    """Hydra writes this file itself, with the whole config."""
    with contextlib.suppress(OSError):
        content = OmegaConf.to_container(OmegaConf.load(path))
        if (scrubbed := credentials.scrubbed_config(content)) != content:
            with replacing(path) as aside:
                OmegaConf.save(scrubbed, aside)


def _start_in_pool(request: Request, name: str, at_once: int) -> "_Later":
    global _pool
    jobs.preload()
    _pool = _pool or Pool(at_once, on_gpus=request.composed.launch.device != "cpu")

    def job() -> None:
        print(f"{name} started", flush=True)
        _run_job(request, quiet=True)
        print(f"{name} {'failed' if _outcome(request.folder) else 'finished'}", flush=True)

    _pool.start(request.folder, job)
    return _Later(_pool, request.folder)


class _Later:
    """The result of a job that still runs. A sweeper that needs the number waits for it."""

    def __init__(self, pool: Pool, folder: Path) -> None:
        self._pool, self._folder = pool, folder

    def __float__(self) -> float:
        self._pool.wait_for(self._folder)
        return _score(summary.read(self._folder))


def _score(content: dict[str, Any]) -> float:
    """A job with no score gets the worst one if the sweeper has a direction, since Optuna gives up on NaN."""
    value = content.get("best", {}).get("value") if content.get("status") == "finished" else None
    direction = _call()["direction"] if _CALL in os.environ else None
    return {"minimize": math.inf, "maximize": -math.inf}.get(str(direction), math.nan) if value is None else value


def _call() -> dict[str, Any]:
    return json.loads(os.environ[_CALL])


def _record_outcome(folder: Path, status: int) -> None:
    write_json(folder / _OUTCOME, {"token": _call()["token"], "status": status})


def _outcome(folder: Path) -> int | None:
    """The exit status of the folder's job, if this call ran it."""
    content = json.loads((folder / _OUTCOME).read_bytes()) if (folder / _OUTCOME).exists() else {}
    return content["status"] if content.get("token") == _call()["token"] else None


def _own_runs() -> dict[Path, int]:
    folders = (path.parent.parent for path in sorted(Path(_call()["folder"]).rglob(_OUTCOME.name)))
    return {folder: status for folder in folders if (status := _outcome(folder)) is not None}


def _identity(config: Any) -> str:
    tree: Any = OmegaConf.to_container(config)
    flat = as_first_released(flatten({key: value for key, value in tree.items() if key != "hydra"}))
    added = added_settings(Config)  # left out at their defaults, so that the jobs of older releases keep their hashes
    flat = {key: value for key, value in flat.items() if key not in added or value != added[key]}
    swept = _call()["keys"]
    kept = {key: value for key, value in flat.items() if not matches(key, sweep.OPERATIONAL) or matches(key, swept)}
    return hashlib.sha256(json.dumps(kept, sort_keys=True, default=str).encode()).hexdigest()[:10]


def _swept(config: Any, hydra: Any) -> dict[str, Any]:
    secrets.remember_those_of(OmegaConf.masked_copy(config, [key for key in config if key != "hydra"]))
    choices = hydra.runtime.choices
    values = {key: choices[key] if key in choices else OmegaConf.select(config, key) for key in _call()["keys"]}
    return credentials.scrubbed_config(
        {key: OmegaConf.to_container(it) if OmegaConf.is_config(it) else it for key, it in values.items()}
    )


def _job_folder(*, _root_: DictConfig) -> str:
    """A job's folder name: what varies, then the config's hash. It has no `=` or `,`, which would need quoting."""
    if _CALL not in os.environ:
        return "job"
    identity = _identity(_root_)
    for earlier in Path(_call()["folder"]).glob(f"*{identity}"):  # perhaps from a grid in which other keys varied
        return earlier.name
    words = [
        f"{key.rpartition('.')[2]}-{f'{value:.4g}' if isinstance(value, float) else value}"
        for key, value in _swept(_root_, _root_.hydra).items()
    ]
    return "_".join(filter(None, [re.sub(r"[^A-Za-z0-9_.+-]+", "-", "_".join(words))[:150], identity]))
