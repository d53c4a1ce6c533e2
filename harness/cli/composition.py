"""Hands the command line to Hydra, and turns Hydra's errors into a `Refusal`, the harness's error for bad input.

Some overrides are rewritten first, to avoid the usual traps of Hydra's grammar; see `_rewritten`.
"""

import dataclasses
import os
import re
import sys
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from harness.checkpoint.stored_settings import StoredSettings
from harness.cli import plan, project, resuming, stored, sweeps
from harness.cli.exits import show
from harness.cli.hints import command_line
from harness.cli.hydra_values import quoted, unresolved
from harness.cli.settings import STORED_CONFIG
from harness.compat.omegaconf_names import root_of
from harness.config import pointers, targets
from harness.config.parse import flatten
from harness.config.schema import Config
from harness.distributed import environment
from harness.errors import HarnessError, Refusal, did_you_mean, first_line, suggest

# The settings whose values are paths or free text, which Hydra's grammar would otherwise try to parse.
_PATH_KEYS = re.compile(
    r"\+*(checkpoint|checkpoint\.mirror|resume|predictions|input|hydra\.\w+\.dir"
    r"|model\.name|task\.teacher_weights|init\.(weights|optimizer_state|progress)"
    r"|data\.(test\.|(val_sets|sources)\.[\w-]+\.)?(\w*root|\w*path|tokenizer|chat_template|prefix|\w+_column))"
)
_OPEN_GROUPS = ("callbacks", "loggers")  # Several files can be chosen from these groups at once.
# These settings are valid, but the shipped configs leave them out. Otherwise a user's own `_target_` would be given
# arguments that it does not take. Hydra wants a `+` before a key that the config lacks, so `_rewritten` adds one.
_ABSENT_KEYS = (
    r"(task\.(class_weights|auroc|teacher|aux_loss|chunked_loss|reference|z_loss|generate|text_metrics|loss_type)"
    r"|task\.simpo_gamma|trainer\.batch_ramp"
    r"|data\.(test|val_sets|sources|allow_change)|input|engine\.tp_plan|trainer\.clip_norms|loader\.sampler)[.=]"
    r"|(extra|data\.(augment|classes|transform|val_transform))\."
)
_SWEEP_FLAGS = {"-m", "--multirun", "hydra.mode=MULTIRUN"}
_PLAIN = re.compile(r"[\w/.*@%+:-]*", re.ASCII)  # Hydra's grammar takes such a value without quotes.


@dataclasses.dataclass(frozen=True)
class _Task:
    """The function that Hydra calls for each job. submitit must be able to pickle it.

    Attributes:
        command: The command's name.
        checkpoint: For `eval` and `predict`, the checkpoint whose config the overrides apply to.
    """

    command: str
    checkpoint: StoredSettings | None

    def __call__(self, config: DictConfig) -> Any:
        try:
            if self.command == "plan":
                return plan.run(config)
            return sweeps.dispatch(self.command, config, self.checkpoint)
        except HarnessError as error:
            # Raise SystemExit, because Hydra would catch any Exception and add a line of its own to the message.
            raise SystemExit(show(error)) from None


def run(command: str, arguments: list[str]) -> int:
    """Compose the config for `command` from its `arguments`, run its jobs, and return the exit status.

    Raises:
        Refusal: Hydra cannot compose the config.
    """
    if not arguments and command not in STORED_CONFIG:
        print(f"Choose an experiment: {command_line(command)} +experiment=NAME\n\n{_experiments()}")
        return 0
    if os.getcwd() not in sys.path:  # Do this now, since `hydra.job.chdir` may change the working folder.
        sys.path.append(os.getcwd())
    try:
        arguments = project.set_up(command if command in STORED_CONFIG else "config", arguments)
    except (HydraException, OmegaConfBaseException) as error:
        raise _as_refusal(error) from None
    arguments = _rewritten(arguments)
    if _SWEEP_FLAGS & set(arguments) and environment.launcher_rank_info() is not None:
        raise Refusal("under torchrun or srun every rank would run the sweep.", "Use -m alone, or with submitit.")
    defaults, checkpoint = dataclasses.asdict(Config()), None
    if command in STORED_CONFIG:
        defaults, arguments, checkpoint = stored.base_for(command, arguments)
    elif command == "train":
        arguments = resuming.with_stored_keys(arguments)
    elif command == "plan":
        arguments.insert(0, "hydra.run.dir=.")  # `plan` writes nothing, so Hydra need not make a folder.
    ConfigStore.instance().store(project.SCHEMA, defaults)
    sweeps.begin()
    app = hydra.main("pkg://harness.conf", project.current().primary, "1.3")(_Task(command, checkpoint))
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, instead of printing them and exiting.
    original_argv = sys.argv
    sys.argv = [sys.argv[0], *arguments]
    try:
        app()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise _as_refusal(error) from None
    except RecursionError:
        raise Refusal(
            "a config names itself in its defaults.",
            "Your file replaces the built-in file of the same name. To extend the built-in file, rename yours.",
        ) from None
    except HarnessError:
        raise
    except Exception as error:
        if sweeps.has_results():  # A launcher or sweeper gave up. The jobs that did run are still worth a table.
            print(f"error: the sweep ended early: {first_line(error)}", file=sys.stderr)
            return sweeps.finish() or 1
        if isinstance(error, OSError) and error.filename:  # Hydra could not make the job's folder.
            raise Refusal(f"cannot use {error.filename}: {error.strerror}.", "Choose another folder.") from None
        raise
    finally:
        sys.argv = original_argv
    return sweeps.finish()


def _experiments() -> str:
    """Return a line for each shipped experiment: its name, and the comment in the second line of its file."""
    files = sorted(project.SHIPPED.glob("experiment/*.yaml"))
    return "\n".join(f"  {file.stem:<18} {file.read_text().splitlines()[1].lstrip('# ')}" for file in files)


def _rewritten(arguments: list[str]) -> list[str]:
    """Return the command line as Hydra needs it: with paths quoted, missing `+` signs added, and the flags last."""
    is_sweep = not _SWEEP_FLAGS.isdisjoint(arguments)
    listed_groups = project.current().groups
    flags: list[str] = []
    overrides = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        is_flag_value = flags and flags[-1] in ("--package", "-p")
        if argument.startswith("-") or is_flag_value or not (equals or argument.startswith("~")):
            flags.append(argument)
        elif _PATH_KEYS.fullmatch(key):
            overrides.append(f"{key}={_quoted_paths(value, is_sweep)}")
        elif key.lstrip("+") in ("experiment", "debug", *_OPEN_GROUPS):
            # Hydra requires a `+` if the primary config's defaults list lacks the group, and refuses one otherwise.
            overrides.append(("" if key.lstrip("+") in listed_groups else "+") + argument.lstrip("+"))
        else:
            overrides.append(argument)
    if any(override.lstrip("+").startswith("data.augment.") for override in overrides):
        overrides = [re.sub(r"^data\.augment=(?=\w)", "data.augment.preset=", override) for override in overrides]
    overrides = _add_or_set(overrides, _ABSENT_KEYS)
    for section in ("model", "task", "optimizer", "scheduler"):
        # Hydra wants a `+` only for those arguments of a new `_target_` that the replaced target did not have. The user
        # cannot know which those are, so accept each argument with or without the `+`.
        if any(override.lstrip("+").startswith(f"{section}._target_=") for override in overrides):
            overrides = _add_or_set(overrides, rf"{section}\.")
    for group in _OPEN_GROUPS:  # Hydra takes several choices from one group only as a list.
        chosen = [override for override in overrides if re.fullmatch(rf"\+{group}=\w+", override)]
        if len(chosen) > 1:
            names = ",".join(override.partition("=")[2] for override in chosen)
            overrides = [f"+{group}=[{names}]", *(override for override in overrides if override not in chosen)]
    if not is_sweep and any(override.startswith(("hydra/launcher=", "hydra/sweeper=")) for override in overrides):
        flags.append("--multirun")  # Without this flag, Hydra ignores the launcher and the sweeper.
    # Put a debug preset last, so that its settings override the experiment's.
    overrides.sort(key=lambda override: override.startswith("+debug="))
    return overrides + flags


def _quoted_paths(value: str, is_sweep: bool) -> str:
    """Return a path, or a list of paths, in quotes, unless the user is evidently writing in Hydra's grammar."""
    if not is_sweep and re.fullmatch(r"\[[^'\"$]+\]", value):
        paths = (quoted(os.path.expanduser(path.strip())) for path in value[1:-1].split(","))
        return f"[{','.join(paths)}]"
    is_grammar = value.startswith(("'", '"', "[", "{_target_")) or "${" in value or (is_sweep and "," in value)
    return value if is_grammar or _PLAIN.fullmatch(value) else quoted(os.path.expanduser(value))


def _add_or_set(overrides: list[str], pattern: str) -> list[str]:
    """Give the overrides that start with `pattern` the prefix `++`, which works whether or not the key exists."""
    return [re.sub(rf"^\+?(?={pattern})", "++", override) for override in overrides]


def _may_take(tree: dict[str, Any], key: str) -> bool:
    """Return whether the `_target_` of the section that holds `key` may take that key as an argument.

    Only the targets in `harness` and `torch.optim` are imported and inspected. For any other target, return True.
    """
    section, _, name = key.rpartition(".")
    target = flatten(tree).get(f"{section}._target_")
    if not str(target).startswith(("harness.", "torch.optim.")):
        return True
    arguments = targets.arguments_of(targets.locate(str(target), section))
    return arguments is None or name in arguments


def _as_refusal(error: Exception) -> Refusal:
    """Return an error of Hydra, OmegaConf or YAML as a short refusal, with a cure where one is known."""
    if isinstance(error, MissingConfigException):
        missing = str(error.missing_cfg_file)
        group, _, name = missing.rpartition("/")
        cure = project.current().cure_for_missing(missing) or suggest(name, error.options or ())
        cure = cure or "Name the folder of your YAML files with --config-dir."
        return Refusal(f"there is no {group or 'config'} called {name}.", cure)
    unknown = re.match(r"Could not override '(.+?)'\.\nTo append", str(error))
    node = getattr(error.__cause__, "parent_node", None)
    if unknown and node is not None:
        return Refusal(f"{unknown[1]} is not a setting.", _cure_for_unknown(unknown[1], unresolved(root_of(node))))
    text = str(error).partition("\nConfig search path")[0].partition("\nSee https://")[0]
    cure = ""
    if "Parse" in type(error).__name__ or "Lexer" in text:
        cure = "Write overrides as KEY=VALUE, and quote a value with spaces or symbols: \"KEY='a b'\"."
    elif isinstance(error.__cause__, OmegaConfBaseException):
        text += f": {first_line(error.__cause__)}"
    return Refusal("\n".join(filter(str.strip, text.strip().splitlines())), cure)


def _cure_for_unknown(key: str, tree: dict[str, Any]) -> str:
    """Return advice for an override of `key`, which the config `tree` does not have."""
    if cure := project.current().cure_for_missing(f"{key}/*"):
        # `key` is a config group in a folder that the user has not passed to `--config-dir`.
        return cure
    known = [
        other
        for other in flatten(tree)
        if other.startswith("hydra.") == key.startswith("hydra.") and not other.startswith(("data.train.", "data.val."))
    ]
    sections = [] if "." in key else list(tree)
    cure = pointers.hint_for_unknown_key(key, known) or did_you_mean(key, known + sections)
    takes_arguments = key.split(".")[0] in ("model", "data", "task", "optimizer", "scheduler")
    # Do not suggest adding the key if it is another library's name for one of the harness's settings.
    if takes_arguments and _may_take(tree, key) and not pointers.hint_for_foreign_key(key):
        cure += f" To pass a new argument, write +{key}=VALUE."
    return cure.strip()
