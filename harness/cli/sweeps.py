"""What the harness adds to Hydra's sweeps.

- A job's folder is named by a hash of its config, so a repeated or extended sweep skips the jobs that are finished.
- A job that fails does not end the sweep.
- With `launch.jobs`, several jobs run at once.
- The sweep ends with a ranked table.

Jobs may run in other processes, or under submitit on other machines. A job therefore learns about the sweep from an
environment variable, and reports its exit status, called its *outcome*, through a file in its folder.
"""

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
from harness.checkpoint.stored_settings import StoredSettings
from harness.cli import jobs
from harness.cli.exits import show
from harness.cli.hints import next_steps, short_path
from harness.cli.hydra_values import unresolved
from harness.cli.pool import Pool
from harness.cli.run_lock import JobRequest
from harness.config import secrets
from harness.config.parse import flatten, matches
from harness.distributed import environment, signals
from harness.errors import HarnessError, Refusal, Stopped
from harness.files import atomic_write, write_json
from harness.reporting import summary, sweep

# The environment variable that describes the running sweep as JSON. It has the sweep's `folder`, the swept `keys`, the
# sweeper's `direction`, and a random `token`. The token distinguishes this command's outcomes from those that earlier
# commands left in the same folder.
_SWEEP_VARIABLE = "HARNESS_SWEEP"
_REQUEUE_PATIENCE_S = 60.0
_OUTCOME = Path(".hydra", "outcome.json")

_pool: Pool | None = None


class Announce(Callback):
    """The Hydra callback that announces a sweep before its first job. conf/launching.yaml registers it."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Describe the sweep in `config` to its jobs, through the environment, and print its folder."""
        params = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
        parsed = OverridesParser.create().parse_overrides([*params, *config.hydra.overrides.task])
        keys = list(dict.fromkeys(override.key_or_group for override in parsed if override.is_sweep_override()))
        folder = os.path.abspath(config.hydra.sweep.dir)
        direction = str(config.hydra.sweeper.get("direction")).rpartition(".")[2]  # Optuna's direction is an enum.
        os.environ[_SWEEP_VARIABLE] = json.dumps(
            {"token": uuid.uuid4().hex, "folder": folder, "keys": keys, "direction": direction}
        )
        print(f"sweep      {short_path(Path(folder))}", flush=True)


def begin() -> None:
    """Forget the sweep of any earlier command in this process, and tell Hydra how to name a job's folder."""
    os.environ.pop(_SWEEP_VARIABLE, None)
    signals.received.clear()
    OmegaConf.register_new_resolver("job_folder", _job_folder, replace=True)


def dispatch(command: str, composed: DictConfig, checkpoint: StoredSettings | None) -> Any:
    """Run one job for Hydra, alone or as part of a sweep, unless the sweep has finished that job already.

    Args:
        command: The command's name.
        composed: The job's config.
        checkpoint: For `eval` and `predict`, the checkpoint whose config is the base.

    Returns:
        The job's score for the sweeper, which is the best value of the monitored metric. If the job is still running
        in the pool, the score is an object whose `float()` waits for that value.
    """
    hydra = HydraConfig.get()
    request = JobRequest(command, composed, hydra, Path(hydra.runtime.output_dir), checkpoint)
    if hydra.mode != RunMode.MULTIRUN:
        try:
            return _score(jobs.run(request))
        finally:
            jobs.discard_if_empty(request.folder)
    settings = _deciding_settings(composed)
    request.config_hash = _config_hash(settings)
    if variables := _variables_in(settings):
        request.environment_hash = _hash(variables)
    request.swept = _swept_values(composed, hydra)
    request.sweep = _sweep_folder().name
    _scrub_secrets(_sweep_folder() / "multirun.yaml")
    name = f"job {hydra.job.num + 1}: " + " ".join(f"{key}={value}" for key, value in request.swept.items())
    earlier = summary.read(request.folder)
    is_same_job = sweep.read_job(request.folder).get("identity") == request.config_hash
    is_finished = is_same_job and earlier.get("status") == "finished"
    # With `resume=auto`, every finished job is skipped. Otherwise only a job that this same command has finished is
    # skipped. A command meets a job twice when its sweeper proposes the same values again.
    if is_finished and (composed.resume == "auto" or _outcome(request.folder) == 0):
        print(f"{name} is finished already", flush=True)
        _record_outcome(request.folder, 0)
        return _score(earlier)
    at_once = composed.launch.get("jobs")
    if isinstance(at_once, int) and at_once > 1 and "SUBMITIT_EXECUTOR" not in os.environ:
        return _start_in_pool(request, name, at_once)
    print(f"\n{name}", flush=True)
    return _run_job(request, quiet=False)


def has_results() -> bool:
    """Return whether this command is a sweep that has run or skipped any job."""
    return _SWEEP_VARIABLE in os.environ and bool(_outcomes())


def finish() -> int:
    """Wait for the sweep's last jobs, print its table, and return its exit status. Without a sweep, return 0."""
    global _pool
    pool, _pool = _pool, None
    if pool is not None:
        pool.close()
    if not has_results():
        return 0
    statuses = _outcomes()
    runs = sweep.rank([folder for folder in statuses if summary.read(folder)])
    if any(run.best or run.summary["status"] == "failed" for run in runs):
        print("\n" + report(runs, _sweep_folder()))
    if set(statuses.values()) == {Refusal.status}:
        return Refusal.status
    return 1 if any(statuses.values()) else 0


def report(runs: list[sweep.SweepRun], folder: Path) -> str:
    """Return the table of the ranked `runs` in the sweep's `folder`, and the commands that evaluate the winner."""
    has_winner = runs[0].best.get("value") is not None
    return sweep.format_report(runs) + (f"\n\n{next_steps(runs[0].folder, folder)}" if has_winner else "")


def _run_job(request: JobRequest, quiet: bool) -> float:
    """Run one job of a sweep, record its exit status, and return its score. A stop signal ends the whole sweep."""
    _record_outcome(request.folder, 1)  # This failure stays on record if the process is killed.
    try:
        content = jobs.run(request, quiet)
    except Stopped as stop:
        if any(map(environment.will_be_requeued, signals.received)):
            signal.raise_signal(signal.SIGUSR2)  # The checkpoint is saved, so submitit's handler may requeue the job.
            # In the first Slurm task, that handler requeues the job and exits, so only the other tasks get here. If
            # they exited now with an error, Slurm might kill the first task before it has requeued the job. So they
            # sleep until the requeue ends them.
            time.sleep(_REQUEUE_PATIENCE_S if os.environ["SUBMITIT_EXECUTOR"] == "slurm" else 0)
        # Raise SystemExit, because Hydra would catch any Exception and start the next job.
        raise SystemExit(show(stop)) from None
    except HarnessError as error:
        # Record the failure in the summary, unless the folder has checkpoints or its summary says "running". Such a
        # folder may belong to another run, or to a job that is still running, whose summary must not be overwritten.
        if not (request.has_checkpoints or summary.read(request.folder).get("status") == "running"):
            request.record_failure(error)
        _record_outcome(request.folder, show(error))
        return _score({})
    _record_outcome(request.folder, 0)
    # A signal that came too late to stop this job must still keep the next one from starting.
    if signals.received and "SUBMITIT_EXECUTOR" not in os.environ:
        raise SystemExit(show(Stopped(min(signals.received))))
    return _score(content)


def _scrub_secrets(path: Path) -> None:
    """Remove the secrets from a config file that Hydra has written itself."""
    with contextlib.suppress(OSError):
        content = unresolved(OmegaConf.load(path))
        if (scrubbed := credentials.redact_config(content)) != content:
            with atomic_write(path) as aside:
                OmegaConf.save(scrubbed, aside)


def _start_in_pool(request: JobRequest, name: str, at_once: int) -> "_PendingScore":
    global _pool
    jobs.preload()
    _pool = _pool or Pool(at_once, on_gpus=request.composed.launch.device != "cpu")

    def job() -> None:
        print(f"{name} started", flush=True)
        _run_job(request, quiet=True)
        print(f"{name} {'failed' if _outcome(request.folder) else 'finished'}", flush=True)

    _pool.start(request.folder, job)
    return _PendingScore(_pool, request.folder)


class _PendingScore:
    """The score of a job that is still running. A sweeper that needs the number calls `float()`, which waits."""

    def __init__(self, pool: Pool, folder: Path) -> None:
        self._pool, self._folder = pool, folder

    def __float__(self) -> float:
        self._pool.wait_for(self._folder)
        return _score(summary.read(self._folder))


def _score(content: dict[str, Any]) -> float:
    """Return the best value of the monitored metric in a job's summary.

    A job that did not finish or has no such value scores NaN. But Optuna gives up on NaN. So if the sweeper is set
    to minimize or to maximize, as Optuna's is, such a job gets the worst possible score instead.
    """
    value = content.get("best", {}).get("value")
    if content.get("status") == "finished" and value is not None:
        return value
    return {"minimize": math.inf, "maximize": -math.inf}.get(_sweep_info().get("direction", ""), math.nan)


def _sweep_info() -> dict[str, Any]:
    """Return what `Announce` has recorded about the running sweep, which is empty outside a sweep."""
    return json.loads(os.environ.get(_SWEEP_VARIABLE, "{}"))


def _sweep_folder() -> Path:
    return Path(_sweep_info()["folder"])


def _record_outcome(folder: Path, status: int) -> None:
    write_json(folder / _OUTCOME, {"token": _sweep_info()["token"], "status": status})


def _outcome(folder: Path) -> int | None:
    """Return the exit status of the folder's job, or None if this command has not run it."""
    content = json.loads((folder / _OUTCOME).read_bytes()) if (folder / _OUTCOME).exists() else {}
    return content["status"] if content.get("token") == _sweep_info()["token"] else None


def _outcomes() -> dict[Path, int]:
    """Return the exit status of each job that this command has run or skipped, by folder."""
    folders = (path.parent.parent for path in sorted(_sweep_folder().rglob(_OUTCOME.name)))
    return {folder: status for folder in folders if (status := _outcome(folder)) is not None}


def _config_hash(settings: dict[str, Any]) -> str:
    """Return the hash that identifies a job's config, from the `settings` that `_deciding_settings` has returned.

    Settings that cannot change the job's result, such as `loggers`, are left out of the hash unless they are swept.
    The environment variables that the settings read are part of the hash, unless they hold a secret. Variables such
    as SLURM_JOB_ID and TMPDIR are left out too, since they change whenever a sweep is submitted again.
    """
    return _hash(settings | _variables_in(settings))


def _deciding_settings(config: Any) -> dict[str, Any]:
    """Return the settings of `config` that are swept or can change the job's result, flat and unresolved."""
    flat = flatten({key: value for key, value in unresolved(config).items() if key != "hydra"})
    swept = _sweep_info()["keys"]
    return {
        key: value for key, value in flat.items() if not matches(key, sweep.OPERATIONAL_KEYS) or matches(key, swept)
    }


def _variables_in(settings: dict[str, Any]) -> dict[str, str | None]:
    """Return the values of the environment variables that the `settings` read and that are part of a job's hash."""
    variables = {name: os.environ.get(name) for name in re.findall(r"oc\.env:\s*(\w+)", str(settings))}
    return {
        f"${name}": text
        for name, text in variables.items()
        if not (credentials.names_a_secret(name, text) or re.search("JOB|TMP", name))
    }


def _hash(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:10]


def _swept_values(config: Any, hydra: Any) -> dict[str, Any]:
    """Return the job's value or group choice for each swept key, without secrets."""
    secrets.remember_secrets(OmegaConf.masked_copy(config, [key for key in config if key != "hydra"]))
    choices = hydra.runtime.choices
    values = {key: choices[key] if key in choices else OmegaConf.select(config, key) for key in _sweep_info()["keys"]}
    return credentials.redact_config(
        {key: unresolved(value) if OmegaConf.is_config(value) else value for key, value in values.items()}
    )


def _job_folder(*, _root_: DictConfig) -> str:
    """Return the name of a job's folder: its swept values, and then its config's hash. This is `${job_folder:}`.

    The name has no `=` or `,`, which would need quoting in an override.
    """
    if _SWEEP_VARIABLE not in os.environ:
        return "job"
    config_hash = _config_hash(_deciding_settings(_root_))
    # An earlier sweep in this folder may have varied other keys, and so have given this same job another name.
    if earlier := next(_sweep_folder().glob(f"*{config_hash}"), None):
        return earlier.name
    words = []
    for key, value in _swept_values(_root_, _root_.hydra).items():
        text = f"{value:.4g}" if isinstance(value, float) else value
        words.append(f"{key.rpartition('.')[2]}-{text}")
    prefix = re.sub(r"[^A-Za-z0-9_.+-]+", "-", "_".join(words))[:150]
    return f"{prefix}_{config_hash}" if prefix else config_hash
