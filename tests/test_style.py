"""The source keeps the conventions that CONTRIBUTING.md describes."""

import ast
import re

import pytest

from tests.running import ROOT

TREES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for folder in ("harness", "models")
    for path in sorted((ROOT / folder).rglob("*.py"))
}
CLASSES = {node.name: node for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)}


def functions_of(node):
    return [child for child in node.body if isinstance(child, ast.FunctionDef)]


def arguments_of(function):
    names = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def bases_of(kind):
    names = [ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in kind.bases]
    known = [CLASSES[name] for name in names if name in CLASSES and CLASSES[name] is not kind]
    return [ancestor for base in known for ancestor in (base, *bases_of(base))]


PROTOCOLS = [kind for kind in CLASSES.values() if any("Protocol" in ast.unparse(base) for base in kind.bases)]


def is_documented_elsewhere(method, kind):
    """An override, or a protocol's method, has its arguments described where it is first declared."""
    declarations = [other for base in (*bases_of(kind), *PROTOCOLS) if base is not kind for other in functions_of(base)]
    return any(
        other.name == method.name and set(arguments_of(method)) <= set(arguments_of(other)) for other in declarations
    )


def gaps_in(function, text):
    missing = [name for name in arguments_of(function) if not re.search(rf"`\**{name}\b|^ +\**{name}:", text, re.M)]
    if missing:
        yield f"does not describe {', '.join(missing)}"
    raises = any(isinstance(node, ast.Raise) and node.exc for node in ast.walk(function))
    if raises and not re.search(r"[Rr]aise|[Rr]efuse", text):
        yield "does not say what it raises"


def undocumented(tree):
    if not ast.get_docstring(tree):
        yield 1, "the module has no docstring"
    public = [node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name[0] != "_"]
    for node in public:
        text = ast.get_docstring(node) or ""
        if not text:
            yield node.lineno, f"{node.name} has no docstring"
        if isinstance(node, ast.FunctionDef):
            yield from ((node.lineno, f"{node.name} {gap}") for gap in gaps_in(node, text))
            continue
        for method in functions_of(node):
            own = ast.get_docstring(method) or ""
            is_setter = any(getattr(decorator, "attr", "") == "setter" for decorator in method.decorator_list)
            if is_setter or (method.name[0] == "_" and method.name != "__init__"):
                continue
            if not own and method.name != "__init__":
                yield method.lineno, f"{node.name}.{method.name} has no docstring"
            elif not is_documented_elsewhere(method, node):
                own += f"\n{text}" if method.name == "__init__" else ""
                yield from ((method.lineno, f"{node.name}.{method.name} {gap}") for gap in gaps_in(method, own))


def obscure(tree):
    for node in ast.walk(tree):
        is_bound = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        if (is_bound and node.id == "it") or (isinstance(node, ast.arg) and node.arg == "it"):
            yield node.lineno, "a variable is called `it`"
        if isinstance(node, ast.For) and isinstance(node.iter, ast.IfExp) and ast.unparse(node.iter.orelse) == "()":
            yield node.lineno, "a loop over `... if condition else ()` stands for an `if`"
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.IfExp | ast.BoolOp):
            yield node.lineno, "an expression stands for an `if`"


def outdated(tree):
    """Find the entries under `Args:` and `Attributes:` that name nothing in the code, as after a rename."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            owners = [node, *bases_of(node)] if isinstance(node, ast.ClassDef) else [node]
            parts = [part for owner in owners for part in ast.walk(owner)]
            names = {getattr(part, field, None) for part in parts for field in ("id", "arg", "attr", "name")}
            for section in re.findall(r"^(?:Args|Attributes):\n((?: +.*\n?)+)", ast.get_docstring(node) or "", re.M):
                for name in set(re.findall(r"^ {4}\**(\w+):", section, re.M)) - names:
                    yield node.lineno, f"{node.name} describes {name}, which it does not have"


@pytest.mark.parametrize("check", [undocumented, obscure, outdated])
def test_no_file_has_anything(check):
    assert [f"{path}:{line}: {fault}" for path, tree in TREES.items() for line, fault in check(tree)] == []
