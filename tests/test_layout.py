"""The package keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
import importlib.util
import re
from collections import Counter

import harness
from tests.running import ROOT

LAYERS = [
    "config",
    "compat",
    "distributed",
    "parallel",
    "engines",
    "checkpoint",
    "pretrained",
    "export",
    "data",
    "init",
]
LAYERS += ["tasks", "optim", "reporting", "planning", "runs", "callbacks", "diagnostics", "training", "jobs", "cli"]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in (ROOT / "harness").rglob("*.py")
}


def imports(tree):
    """The modules of ours that it imports, anywhere in it and for any purpose."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = getattr(node, "module", None)
            names = [parent, *(f"{parent}.{it.name}" if parent else it.name for it in node.names)]
            yield from (name for name in names if name in SOURCES)


def test_imports_point_one_way():
    for name, tree in SOURCES.items():
        own, used = name.split(".")[1], {it.split(".")[1] for it in imports(tree)} & set(LAYERS)
        assert own not in LAYERS or all(LAYERS.index(it) <= LAYERS.index(own) for it in used), name
    assert not any(re.search(r"(from|import) harness", path.read_text()) for path in (ROOT / "models").glob("*.py"))


def test_there_is_no_import_cycle_and_one_copy_of_the_package():
    graph = {name: set(imports(tree)) for name, tree in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)
    assert not any(importlib.util.find_spec(f"harness.{name}") for name in ("harness", "tests", "train"))
    assert harness.models.__file__ == str(ROOT / "models" / "__init__.py")


def test_only_engines_know_which_engine_runs():
    for name, tree in SOURCES.items():
        knows = re.search(r"(import|from) fairscale|distributed\.fsdp|== '(fsdp|fairscale|ddp)", ast.unparse(tree))
        assert name.split(".")[1] in ("engines", "compat") or not knows, name


def test_no_class_name_has_two_meanings():
    names = Counter(it.name for tree in SOURCES.values() for it in tree.body if isinstance(it, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
