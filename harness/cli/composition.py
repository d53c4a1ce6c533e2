"""Handing the command line to Hydra, and turning its errors into ours."""

import dataclasses
import os
import re
import sys
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.checkpoint.stored_settings import Stored
from harness.cli import jobs, project, resuming, stored, sweeps
from harness.cli.exits import show
from harness.cli.settings import STORED_CONFIG
from harness.compat.omegaconf_names import root_of
from harness.config import pointers
from harness.config.parse import flatten
from harness.config.schema import Config
from harness.distributed import environment
from harness.errors import HarnessError, Refusal, did_you_mean, first_line, suggest

_PATH_KEYS = re.compile(
    r"\+*(checkpoint|resume|predictions|input|task\.teacher_weights|init\.(weights|optimizer_state)|model\.name|checkpoint\.mirror|data\.(test\.|(val_sets|sources)\.[\w-]+\.)?(root|\w*path|tokenizer|chat_template|prefix|\w+_column)|hydra\.\w+\.dir)"
)
_OPEN_GROUPS = ("callbacks", "loggers")
# Settings that the shipped configs leave out, so that released runs and users' own targets do not get new arguments.
_ABSENT_KEYS = (
    r"(task\.(class_weights|auroc|teacher|aux_loss|chunked_loss|reference)"
    r"|data\.(test|val_sets|sources|allow_change)|input)[.=]|extra\."
)
_SWEEP_FLAGS = {"-m", "--multirun", "hydra.mode=MULTIRUN"}
_PLAIN = re.compile(r"[\w/.*@%+:-]*", re.ASCII)


@dataclasses.dataclass(frozen=True)
class _Task:
    """Hydra's task function. A class, since submitit has to pickle it."""

    command: str
    checkpoint: Stored | None  # whose config is the base, for eval and predict

    def __call__(self, config: DictConfig) -> Any:
        try:
            return (
                jobs.plan(config) if self.command == "plan" else sweeps.dispatch(self.command, config, self.checkpoint)
            )
        except HarnessError as error:
            raise SystemExit(show(error)) from None  # past Hydra, which would add a line of its own


def run(command: str, arguments: list[str]) -> int:
    """Run one of the commands that take a config, and return its exit status."""
    if not arguments and command not in STORED_CONFIG:
        print(f"Choose an experiment: {jobs.command_line(command)} +experiment=NAME\n\n{experiments()}")
        return 0
    if os.getcwd() not in sys.path:  # now, as the user's config may have Hydra change the working folder
        sys.path.append(os.getcwd())
    try:
        arguments = project.adopt(command if command in STORED_CONFIG else "config", arguments)
    except (HydraException, OmegaConfBaseException) as error:
        raise _as_refusal(error) from None
    own = project.current()
    arguments = _tidied(arguments, bool(_SWEEP_FLAGS & set(arguments)), own.groups)
    if _SWEEP_FLAGS & set(arguments) and environment.given_rank() is not None:
        raise Refusal("under torchrun or srun every rank would run the sweep.", "Use -m alone, or with submitit.")
    defaults, checkpoint = dataclasses.asdict(Config()), None
    if command in STORED_CONFIG:
        defaults, arguments, checkpoint = stored.base_for(command, arguments)
    elif command == "train":
        arguments = resuming.with_stored_keys(arguments)
    elif command == "plan":
        arguments.insert(0, "hydra.run.dir=.")  # it writes nothing
    ConfigStore.instance().store(project.SCHEMA, defaults)
    if own.folders and not own.find("defaults"):  # its name in copies of the first release's config.yaml
        ConfigStore.instance().store("defaults", defaults)
    sweeps.begin()
    app = hydra.main("pkg://harness.conf", own.primary, "1.3")(_Task(command, checkpoint))
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that it raises, rather than prints and exits
    program, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        app()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise _as_refusal(error) from None
    except RecursionError:
        raise Refusal(
            "a config names itself in its defaults.",
            "A file of yours replaces the built-in of its name. To build on that one, give yours another name.",
        ) from None
    except HarnessError:
        raise
    except Exception as error:  # a launcher or sweeper gave up; the jobs that did run are still worth a table
        if isinstance(error, OSError) and error.filename and not sweeps.has_results():  # Hydra makes the job's folder
            raise Refusal(f"cannot use {error.filename}: {error.strerror}.", "Choose another folder.") from None
        if not sweeps.has_results():
            raise
        print(f"error: the sweep ended early: {first_line(error)}", file=sys.stderr)
        return sweeps.finish() or 1
    finally:
        sys.argv = program
    return sweeps.finish()


def experiments() -> str:
    """The shipped experiments, each with the comment under its package line."""
    files = sorted(project.SHIPPED.glob("experiment/*.yaml"))
    return "\n".join(f"  {file.stem:<16}{file.read_text().splitlines()[1].lstrip('# ')}" for file in files)


def _tidied(arguments: list[str], sweeping: bool, listed_groups: set[str]) -> list[str]:
    """Spare users Hydra's traps: a path with `=` in it, a missing `+`, a flag between overrides, a forgotten -m."""
    flags: list[str] = []
    overrides = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        takes_value = flags and flags[-1] in ("--package", "-p")
        if argument.startswith("-") or takes_value or not (equals or argument.startswith("~")):
            flags.append(argument)
            continue
        is_grammar = value.startswith(("'", '"', "[", "{_target_")) or "${" in value or (sweeping and "," in value)
        if _PATH_KEYS.fullmatch(key) and re.fullmatch(r"\[[^'\"$]+\]", value) and not sweeping:  # a list of paths
            paths = (jobs.quoted(os.path.expanduser(it.strip())) for it in value[1:-1].split(","))
            argument = f"{key}=[{','.join(paths)}]"
        elif _PATH_KEYS.fullmatch(key) and not _PLAIN.fullmatch(value) and not is_grammar:
            argument = f"{key}={jobs.quoted(os.path.expanduser(value))}"
        if key.lstrip("+") in ("experiment", "debug", *_OPEN_GROUPS):  # Hydra wants a + unless the group is listed
            argument = ("" if key.lstrip("+") in listed_groups else "+") + argument.lstrip("+")
        overrides.append(argument)
    overrides = [re.sub(rf"^\+?(?={_ABSENT_KEYS})", "++", it) for it in overrides]
    for section in (
        "model",
        "task",
        "optimizer",
        "scheduler",
    ):  # nobody can tell which arguments of a new `_target_` need a `+`
        if any(it.lstrip("+").startswith(f"{section}._target_=") for it in overrides):
            overrides = [re.sub(rf"^\+?(?={section}\.)", "++", it) for it in overrides]
    for group in _OPEN_GROUPS:  # Hydra takes several choices from one group only as a list
        chosen = [it for it in overrides if re.fullmatch(rf"\+{group}=\w+", it)]
        if len(chosen) > 1:
            merged = f"+{group}=[{','.join(it.partition('=')[2] for it in chosen)}]"
            overrides = [merged, *(it for it in overrides if it not in chosen)]
    if not sweeping and any(override.startswith(("hydra/launcher=", "hydra/sweeper=")) for override in overrides):
        flags.append("--multirun")  # without it Hydra ignores both
    return [*sorted(overrides, key=lambda override: override.startswith("+debug=")), *flags]


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, MissingConfigException):
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        cure = project.current().cure_for_missing(str(error.missing_cfg_file)) or suggest(name, error.options or ())
        cure = cure or "Name the folder of your YAML files with --config-dir."
        return Refusal(f"there is no {group or 'config'} called {name}.", cure)
    unknown = re.match(r"Could not override '(.+?)'\.\nTo append", str(error))
    node = getattr(error.__cause__, "parent_node", None)
    if unknown and node is not None:
        tree: Any = OmegaConf.to_container(root_of(node))
        keys = [key for key in flatten(tree) if key.startswith("hydra.") == unknown[1].startswith("hydra.")]
        if elsewhere := project.current().cure_for_missing(f"{unknown[1]}/*"):
            return Refusal(f"{unknown[1]} is not a setting.", elsewhere)
        keys = [key for key in keys if not key.startswith(("data.train.", "data.val."))]
        sections = [] if "." in unknown[1] else list(tree)
        nearest = pointers.elsewhere(unknown[1], keys) or did_you_mean(unknown[1], [*keys, *sections])
        adding = f" To pass a new argument, write +{unknown[1]}=VALUE."
        opens = unknown[1].split(".")[0] in ("model", "data", "task", "optimizer", "scheduler")
        opens &= not pointers.pointer(unknown[1])  # another library's name for a setting of ours
        return Refusal(f"{unknown[1]} is not a setting.", (nearest + adding if opens else nearest).strip())
    text = str(error).partition("\nConfig search path")[0].partition("\nSee https://")[0]
    cure = ""
    if "Parse" in type(error).__name__ or "Lexer" in text:
        cure = "Write overrides as KEY=VALUE, and quote a value with spaces or signs: \"KEY='a b'\"."
    elif isinstance(error.__cause__, OmegaConfBaseException):
        text += f": {first_line(error.__cause__)}"
    return Refusal("\n".join(line for line in text.strip().splitlines() if line.strip()), cure)
