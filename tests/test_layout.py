"""The package keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
import importlib.util
import re

import harness
from tests.running import ROOT

LAYERS = ["config", "compat", "distributed", "engines", "checkpoint", "data", "init", "tasks", "optim", "reporting"]
LAYERS += ["callbacks", "training", "jobs", "cli"]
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


def test_public_classes_and_methods_say_what_they_do():
    def is_described(node):
        return len((ast.get_docstring(node) or "").removeprefix("Collective.").split()) >= 2

    silent = []
    for name, tree in SOURCES.items():
        for kind in (it for it in tree.body if isinstance(it, ast.ClassDef) and not it.name.startswith("_")):
            methods = [it for it in kind.body if isinstance(it, ast.FunctionDef) and not it.name.startswith("_")]
            methods = [it for it in methods if not any(getattr(d, "attr", "") == "setter" for d in it.decorator_list)]
            silent += [f"{name}.{kind.name}.{it.name}" for it in [kind, *methods] if not is_described(it)]
    assert silent == []
