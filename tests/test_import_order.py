"""Imports point down the table in docs/architecture.md, wherever in a file they stand."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "allennlp_t5heads"
ROWS = [
    "__main__",
    "__init__",
    "patches",
    "notebook",
    "commands serving testing",
    "shrinking checking",
    "evaluation",
    "predictor model stock_model assembly t5_module",
    "analysis surgery",
    "answers",
    "training decoding metrics",
    "data",
    "checkpoints",
    "task",
    "tokenization",
    "engine",
    "modules",
    "attention",
    "layers",
    "geometry files errors compat",
]
DEPTH = {place: depth for depth, row in enumerate(ROWS) for place in row.split()}


def place_of(parts):
    """The folder or top-level file behind a dotted name within the package."""
    is_place = parts and ((PACKAGE / parts[0]).is_dir() or (PACKAGE / f"{parts[0]}.py").exists())
    return parts[0] if is_place else "__init__"


def imported_names(source, package):
    """(line, dotted name) for late, relative and `import_module` imports too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            for alias in node.names:
                yield node.lineno, ".".join(filter(None, [*base, node.module, alias.name]))
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if called in ("import_module", "__import__"):
                yield node.lineno, node.args[0].value


@pytest.fixture(scope="module")
def imports():
    """For each (importing place, imported place), the lines that do it."""
    found = {}
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        source = path.read_text(encoding="utf-8")
        for line, name in imported_names(source, [PACKAGE.name, *parts[:-1]]):
            top, *rest = name.split(".")
            if top == PACKAGE.name and place_of(rest) != parts[0]:
                where = f"{path.relative_to(PACKAGE)}:{line} imports {name}"
                found.setdefault((parts[0], place_of(rest)), []).append(where)
    return found


def test_every_kind_of_import_is_seen():
    source = "import a.b\ndef f():\n  from ..c import d\n  importlib.import_module('e.f')"
    assert sorted(imported_names(source, ["top", "x"])) == [(1, "a.b"), (3, "top.c.d"), (4, "e.f")]


def test_every_place_has_a_row():
    places = {path.relative_to(PACKAGE).with_suffix("").parts[0] for path in PACKAGE.rglob("*.py")}
    assert places <= set(DEPTH)


def test_no_import_points_up(imports):
    assert ("commands", "errors") in imports
    upward = [
        line
        for (importer, imported), lines in imports.items()
        if DEPTH[imported] < DEPTH[importer]
        for line in lines
    ]
    assert not upward, "\n".join(upward)


def test_the_places_of_one_row_form_no_cycle(imports):
    edges = {pair for pair in imports if DEPTH[pair[0]] == DEPTH[pair[1]]}
    # An import of a place that imports nothing cannot be part of a cycle.
    while leaves := {edge for edge in edges if edge[1] not in {first for first, _ in edges}}:
        edges -= leaves
    assert not edges, "\n".join(imports[edge][0] for edge in sorted(edges))
