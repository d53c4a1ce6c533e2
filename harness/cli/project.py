"""Adds the user's own config folders to Hydra. Together, these folders are called the *project*.

The user's folders are searched before the folder that ships with the harness, and may have their own primary config.

Hydra never sees flags such as `--config-dir`. `set_up` takes them off the command line, and registers two plugins:
`_FoldersFirst` puts the folders at the front of the search path, and `_UserFolder` loads their files.
"""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from harness.cli import yaml_files
from harness.cli.hints import short_path
from harness.cli.hydra_values import section, unresolved
from harness.errors import Refusal, listing, suggest

SHIPPED = Path(str(importlib.import_module("harness.conf").__file__)).resolve().parent
# The name of the config that holds the schema's defaults. For `eval` and `predict`, that config holds the checkpoint's
# settings instead.
SCHEMA = "harness_defaults"
_FLAGS = {"-cd": "--config-dir", "-cp": "--config-path", "-cn": "--config-name"}
# The files of these groups set top-level keys, even without a `# @package _global_` line.
_GLOBAL_GROUPS = ("experiment", "debug")
_SUFFIXES = (".yaml", ".yml")


@dataclass
class Project:
    """The user's config folders, for one command.

    Attributes:
        base: The name of the command's shipped primary config.
        primary: The name of the primary config that Hydra composes, which `--config-name` may change.
        folders: The user's config folders, in the order in which they are searched.
        start: The working folder from before any `hydra.job.chdir`.
    """

    base: str = "config"
    primary: str = "config"
    folders: list[Path] = field(default_factory=list)
    start: Path = field(default_factory=Path.cwd)

    def find(self, name: str) -> Path | None:
        """Return the user's file for the config `name`, or None."""
        return next(filter(None, (_file_in(folder, name) for folder in self.folders)), None)

    def content(self, name: str) -> dict[str, Any]:
        """Return the content of the user's file for the config `name`, or an empty dict if there is no such file.

        Raises:
            Refusal: The file is not a mapping, or its `defaults` is not a list.
        """
        path = self.find(name)
        content = unresolved(yaml_files.read(path).content) if path else {}
        if not isinstance(content, dict) or not isinstance(content.get("defaults") or [], list):
            raise Refusal(f"{path} is not a primary config.", "Write KEY: VALUE lines, and `defaults` as a list.")
        return content

    @property
    def groups(self) -> set[str]:
        """The config groups in the defaults list of the user's primary config."""
        return {
            name.removeprefix("optional ").lstrip("/") for name, is_group in self._entries(self.primary) if is_group
        }

    def merged_primary(self) -> Any:
        """Return the user's primary config, merged over the shipped one.

        The merged defaults list has the shipped entries first, and then the user's. A shipped entry is left out if the
        user's list names the same group or config.
        """
        users = self.content(self.primary)
        section(users, "hydra").pop("searchpath", None)  # `set_up` has added those paths to `self.folders`.
        entries = users.pop("defaults", None) or []
        if "_self_" not in entries:
            entries.append("_self_")
        listed = {name for name, _ in self._entries(self.primary)}
        if self.base in listed and not self.find(self.base):  # The user's list includes the shipped config itself.
            return OmegaConf.create(users | {"defaults": entries})
        shipped = unresolved(OmegaConf.load(SHIPPED / f"{self.base}.yaml"))
        taken = {"_self_", *self.groups, *listed}
        first = [
            entry
            for entry in shipped.pop("defaults")
            if (entry if isinstance(entry, str) else next(iter(entry))) not in taken
        ]
        return OmegaConf.merge(shipped, users, {"defaults": first + entries})

    def notes(self, choices: dict[str, Any]) -> list[str]:
        """Return notes that tell the user which of their own config files are in effect.

        The notes name the user's primary config, and the files that replace shipped ones. They also name files in a
        folder such as ./conf that are not read because `--config-dir` is missing. `choices` is Hydra's choice from each
        config group.
        """
        chosen = [f"{group.partition('@')[0]}/{name}" for group, name in choices.items() if name]
        shipped = [name for name in dict.fromkeys([*chosen, "launching"]) if _file_in(SHIPPED, name)]
        notes = []
        if primary := self.find(self.primary):
            notes.append(f"{short_path(primary)} is the primary config, on top of the harness's defaults")
        if replacing := [short_path(path) for name in shipped if (path := self.find(name))]:
            notes.append(f"your own files replace the built-in ones of the same names: {listing(replacing, 20)}")
        for folder in map(Path, ("conf", "configs", "config")):
            unread = [path for name in [self.base, *shipped] if (path := _file_in(folder, name))]
            if unread and not self.folders and _is_users_folder(folder):
                notes.append(
                    f"the built-in files are used, and not {listing(unread)}; to use yours, add --config-dir {folder}"
                )
        return notes

    def cure_for_missing(self, name: str) -> str:
        """Return the advice to add `--config-dir`, if a nearby folder has the config `name`. Otherwise return "".

        The search covers the working folder and two levels below it. `name` may end in `*`, to look for any config of a
        group.
        """
        if re.fullmatch(r"\w[\w./-]*\*?", name):
            for depth in ("", "*/", "*/*/"):
                for path in sorted(Path().glob(f"{depth}{name}.y*ml")):
                    folder = path.parents[name.count("/")]
                    if _is_users_folder(folder):
                        return f"It is in {folder}: add --config-dir {folder}"
        return ""

    def _entries(self, name: str, depth: int = 0) -> Iterator[tuple[str, bool]]:
        """Yield each name in the defaults list of the user's config `name`, and whether that name is a group.

        If the list includes another top-level file of the user's, the entries of that file are yielded too.
        """
        if depth > 20:
            raise Refusal(
                f"{self.find(name)} names itself in its defaults.",
                "Remove that entry: the built-in defaults are included anyway.",
            )
        for entry in self.content(name).get("defaults") or []:
            if isinstance(entry, dict):
                yield from ((str(key).removesuffix("@_global_"), True) for key in entry)
            elif isinstance(entry, str) and entry != "_self_":
                included = _without_suffix(entry.removeprefix("/"))
                yield included, False
                if "/" not in included:
                    yield from self._entries(included, depth + 1)


class _UserFolder(ConfigSource):
    """Hydra's config source for one of the user's folders.

    The source holds its own reference to the project. submitit pickles the source for a job in another process, where
    the global `_current` has not been set up.
    """

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._project = _current

    @staticmethod
    def scheme() -> str:
        return "project"

    def load_config(self, config_path: str) -> ConfigResult:
        file = yaml_files.read(_file_in(Path(self.path), config_path))  # type: ignore[arg-type]
        is_primary = config_path.removesuffix(".yaml") == self._project.primary
        is_global = is_primary or (config_path.partition("/")[0] in _GLOBAL_GROUPS and file.package is None)
        content = self._project.merged_primary() if is_primary else file.content
        return ConfigResult(
            self.provider, self.full_path(), content, {"package": "_global_" if is_global else file.package}
        )

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return _file_in(Path(self.path), config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        paths = [path for path in Path(self.path, config_path).iterdir() if not path.name.startswith((".", "__"))]
        groups = {path.name for path in paths if path.is_dir() and results_filter != ObjectType.CONFIG}
        return sorted(
            groups | {path.stem for path in paths if path.suffix in _SUFFIXES and results_filter != ObjectType.GROUP}
        )


class _FoldersFirst(SearchPathPlugin):
    """Puts the user's folders before the shipped one in Hydra's search path."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in _current.folders:
            search_path.prepend("project", f"project://{folder}", SearchPathQuery(provider="main"))


_current = Project()


def current() -> Project:
    """Return the project of the command that this process runs."""
    return _current


def set_up(base: str, arguments: list[str]) -> list[str]:
    """Make the config folders on the command line the current project, and return the remaining arguments.

    Args:
        base: The name of the command's shipped primary config.
        arguments: The command line. `--config-dir`, `--config-path`, `--config-name` and `hydra.searchpath` are taken
            out of it.

    Raises:
        Refusal: A named folder or the primary config does not exist.
    """
    global _current
    given: dict[str, list[str]] = {flag: [] for flag in _FLAGS.values()}
    remaining = []
    search_path: Any = None
    words = iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        flag = _FLAGS.get(flag, flag)
        if flag in given:
            given[flag].append(value if equals else next(words, ""))
        elif flag.lstrip("+") == "hydra.searchpath":
            search_path = OverridesParser.create().parse_override(word).value()
        else:
            remaining.append(word)
    folders = [_folder(location, flag) for flag in ("--config-path", "--config-dir") for location in given[flag]]
    name = _without_suffix(given["--config-name"][-1]) if given["--config-name"] else base
    _current = project = Project(base, name, [folder for folder in folders if folder != SHIPPED])
    if name != base and not project.find(name):
        names = [path.stem for folder in project.folders for path in folder.glob("*.y*ml")]
        cure = project.cure_for_missing(name) or suggest(name, names) or "Name its folder with --config-dir."
        raise Refusal(f"there is no primary config called {name}.", cure)
    if search_path is None:
        search_path = OmegaConf.select(OmegaConf.create(project.content(name)), "hydra.searchpath", default=[])
    if isinstance(search_path, str):
        search_path = [search_path]
    project.folders += [_folder(str(location), "hydra.searchpath") for location in search_path]
    for plugin in (_UserFolder, _FoldersFirst):
        Plugins.instance().register(plugin)
    return remaining


def _folder(location: str, key: str) -> Path:
    """Return the folder at a path, or at a file:// or pkg:// URL. `key` is the flag or setting that names it."""
    if location == "pkg://harness.conf":
        return SHIPPED
    path = Path(os.path.expanduser(location.removeprefix("file://")))
    candidates = [path]
    if location.startswith("pkg://"):
        top, *below = re.split(r"[./]", location.removeprefix("pkg://"))
        package = importlib.util.find_spec(top)
        candidates = [Path(root, *below) for root in (package and package.submodule_search_locations) or ()]
    elif key == "--config-path":  # Hydra takes this flag's path relative to the script's folder.
        candidates.append(Path(sys.argv[0]).parent / path)
    for candidate in candidates:
        if location and candidate.is_dir():
            return candidate.resolve()
    raise Refusal(f"{key} is {location!r}, but there is no such folder.", "Name the folder of your YAML files.")


def _without_suffix(name: str) -> str:
    return re.sub(r"\.ya?ml$", "", name)


def _file_in(folder: Path, name: str) -> Path | None:
    """Return the YAML file of the config `name` in `folder`, or None."""
    return next(filter(Path.is_file, (folder / (_without_suffix(name) + suffix) for suffix in _SUFFIXES)), None)


def _is_users_folder(folder: Path) -> bool:
    return folder.is_dir() and folder.resolve() != SHIPPED and not folder.name.startswith(".")
