"""The user's own config folders: searched before ours, and with their primary config laid on top of ours."""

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
from harness.errors import Refusal, listing, suggest

SHIPPED = Path(str(importlib.import_module("harness.conf").__file__)).resolve().parent
SCHEMA = "harness_defaults"  # the config that holds the schema's defaults, or a checkpoint's stored config
_FLAGS = {"-cd": "--config-dir", "-cp": "--config-path", "-cn": "--config-name"}
_GLOBAL_GROUPS = ("experiment", "debug")  # whose files set keys of the whole config, with or without a header
_SUFFIXES = (".yaml", ".yml")


@dataclass
class Project:
    """`base` is the command's shipped primary config. `primary` is the one that is composed: the user's, or that."""

    base: str = "config"
    primary: str = "config"
    folders: list[Path] = field(default_factory=list)
    start: Path = field(default_factory=Path.cwd)  # the working folder, before any hydra.job.chdir
    read_notes: list[str] = field(default_factory=list)

    def find(self, name: str) -> Path | None:
        """The user's file of this config."""
        return next(filter(None, (_file_in(folder, name) for folder in self.folders)), None)

    def content(self, name: str) -> dict[str, Any]:
        """What that file holds; nothing if there is none."""
        path = self.find(name)
        content = OmegaConf.to_container(yaml_files.read(path).content) if path else {}
        if not isinstance(content, dict) or not isinstance(content.get("defaults") or [], list):
            raise Refusal(f"{path} is not a primary config.", "Write KEY: VALUE lines, and `defaults` as a list.")
        return content  # type: ignore[return-value]

    @property
    def groups(self) -> set[str]:
        """Those that the user's primary config has in its defaults list."""
        return {it.removeprefix("optional ").lstrip("/") for it, is_group in self._entries(self.primary) if is_group}

    def on_top_of_ours(self) -> Any:
        """The user's primary config, after the shipped one's defaults, less the groups that it chooses itself."""
        own, listed = self.content(self.primary), [name for name, _ in self._entries(self.primary)]
        entries = own.pop("defaults", None) or []
        if isinstance(own.get("hydra"), dict):
            own["hydra"].pop("searchpath", None)  # those are among the folders by now
        ours: Any = OmegaConf.to_container(OmegaConf.load(SHIPPED / f"{self.base}.yaml"))
        taken = {"_self_", *self.groups, *listed}
        first = [it for it in ours.pop("defaults") if (it if isinstance(it, str) else next(iter(it))) not in taken]
        if self.base in listed and not self.find(self.base):  # it names the shipped one itself
            first, ours = [], {}
        entries = [*first, *entries, *([] if "_self_" in entries else ["_self_"])]
        return OmegaConf.merge(ours, own, {"defaults": entries})

    def notes(self, choices: dict[str, Any]) -> list[str]:
        """Which of the user's files have replaced ours, and which look as if they should have."""
        chosen = [f"{group.partition('@')[0]}/{name}" for group, name in choices.items() if name]
        shipped = [it for it in dict.fromkeys([*chosen, "launching"]) if _file_in(SHIPPED, it)]
        notes = list(self.read_notes)
        if primary := self.find(self.primary):
            notes.append(f"{shown(primary)} is the primary config, on top of the harness's defaults")
        if won := [shown(path) for name in shipped if (path := self.find(name))]:
            notes.append(f"your own files replace the built-in ones of the same names: {listing(won, 20)}")
        usual = [] if self.folders else [it for it in map(Path, ("conf", "configs", "config")) if _is_users(it)]
        for folder in usual:
            if unread := [path for name in [self.base, *shipped] if (path := _file_in(folder, name))]:
                notes.append(f"the built-in files are used, and not {listing(unread)}; for that: --config-dir {folder}")
        return notes

    def cure_for_missing(self, name: str) -> str:
        """If a folder near the working one has this config: the flag that is missing."""
        near = (path.parents[name.count("/")] for depth in ("", "*/", "*/*/") for path in _matches(depth, name))
        folder = next((it for it in near if _is_users(it)), None)
        return f"It is in {folder}: add --config-dir {folder}" if folder else ""

    def _entries(self, name: str, depth: int = 0) -> Iterator[tuple[str, bool]]:
        """The defaults of a config and of the user's configs that it names, each with whether it is a group."""
        if depth > 20:
            raise Refusal(f"{self.find(name)} names itself in its defaults.", "Remove that: ours are included anyway.")
        for entry in self.content(name).get("defaults") or []:
            if isinstance(entry, dict):
                yield from ((re.sub(r"@_global_$", "", str(key)), True) for key in entry)
            elif isinstance(entry, str) and entry != "_self_":
                yield (other := re.sub(r"^/|\.ya?ml$", "", entry)), False
                yield from self._entries(other, depth + 1) if "/" not in other else ()


class _Files(ConfigSource):
    """One of the user's folders, as Hydra sees it. It keeps its project, since submitit pickles it."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._project = _current

    @staticmethod
    def scheme() -> str:
        return "project"

    def load_config(self, config_path: str) -> ConfigResult:
        file = yaml_files.read(_file_in(Path(self.path), config_path))  # type: ignore[arg-type]
        if file.note and file.note not in self._project.read_notes:
            self._project.read_notes.append(file.note)
        is_primary = config_path.removesuffix(".yaml") == self._project.primary
        is_global = is_primary or (config_path.partition("/")[0] in _GLOBAL_GROUPS and file.package is None)
        content = self._project.on_top_of_ours() if is_primary else file.content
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
        paths = [it for it in Path(self.path, config_path).iterdir() if not it.name.startswith((".", "__"))]
        groups = {it.name for it in paths if it.is_dir() and results_filter != ObjectType.CONFIG}
        return sorted(
            groups | {it.stem for it in paths if it.suffix in _SUFFIXES and results_filter != ObjectType.GROUP}
        )


class _FoldersFirst(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in _current.folders:
            search_path.prepend("project", f"project://{folder}", SearchPathQuery(provider="main"))


_current = Project()


def current() -> Project:
    """That of the command which this process runs."""
    return _current


def adopt(base: str, arguments: list[str]) -> list[str]:
    """Find the project that the arguments name, and tell Hydra of it. Returns the other arguments."""
    global _current
    given: dict[str, list[str]] = {flag: [] for flag in _FLAGS.values()}
    others, more, words = [], None, iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if (flag := _FLAGS.get(flag, flag)) in given:
            given[flag].append(value if equals else next(words, ""))
        elif flag.lstrip("+") == "hydra.searchpath":
            more = OverridesParser.create().parse_override(word).value()
        else:
            others.append(word)
    folders = [_folder(it, flag) for flag in ("--config-path", "--config-dir") for it in given[flag]]
    name = re.sub(r"\.ya?ml$", "", given["--config-name"][-1]) if given["--config-name"] else base
    _current = project = Project(base, name, [it for it in folders if it != SHIPPED])
    if name != base and not project.find(name):
        names = [path.stem for folder in project.folders for path in folder.glob("*.y*ml")]
        cure = project.cure_for_missing(name) or suggest(name, names) or "Name its folder with --config-dir."
        raise Refusal(f"there is no primary config called {name}.", cure)
    if more is None:
        more = OmegaConf.select(OmegaConf.create(project.content(name)), "hydra.searchpath", default=[])
    project.folders += [_folder(str(it), "hydra.searchpath") for it in ([more] if isinstance(more, str) else more)]  # type: ignore[union-attr]
    for plugin in (_Files, _FoldersFirst):
        Plugins.instance().register(plugin)
    return others


def shown(path: Path) -> str:
    """The path as short as it can be typed from the working folder."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _folder(location: str, key: str) -> Path:
    """Hydra takes --config-path from the script's folder, and the others from the working one."""
    path = Path(os.path.expanduser(location.removeprefix("file://")))
    candidates = [path, *([Path(sys.argv[0]).parent / path] if key == "--config-path" else [])]
    if location.startswith("pkg://"):
        top, *below = re.split(r"[./]", location.removeprefix("pkg://"))
        package = importlib.util.find_spec(top)
        candidates = [Path(it, *below) for it in (package and package.submodule_search_locations) or ()]
        candidates += [SHIPPED] if location == "pkg://harness.conf" else []
    if not (location and (found := next((it for it in candidates if it.is_dir()), None))):
        raise Refusal(f"{key} is {location!r}, but there is no such folder.", "Name the folder of your YAML files.")
    return found.resolve()


def _file_in(folder: Path, name: str) -> Path | None:
    stem = re.sub(r"\.ya?ml$", "", name)
    return next((path for suffix in _SUFFIXES if (path := folder / (stem + suffix)).is_file()), None)


def _matches(depth: str, name: str) -> list[Path]:
    return sorted(Path().glob(f"{depth}{name}.y*ml")) if re.fullmatch(r"\w[\w./-]*\*?", name) else []


def _is_users(folder: Path) -> bool:
    return folder.is_dir() and folder.resolve() != SHIPPED and not folder.name.startswith(".")
