"""Other libraries are changed only in patches/, and docs/install.md lists every change."""

import ast
import re
import sys
from pathlib import Path

import pytest
from allennlp.common import Registrable

from allennlp_t5heads.patches.mechanism import lend, patch

CHECKOUT = Path(__file__).parents[2]
PATCHES = CHECKOUT / "allennlp_t5heads" / "patches"
SOURCES = [*CHECKOUT.glob("allennlp_t5heads/**/*.py"), *CHECKOUT.glob("allennlp_t5heads_*.py")]
# Python's streams, and settings that a library offers as plain attributes.
SETTINGS = re.compile(r"sys$|torch\.backends\.|allennlp\.common\.logging\.FILE_FRIENDLY_LOGGING")


def table(heading):
    """The names in the first column of the table with that heading."""
    page = (CHECKOUT / "docs" / "install.md").read_text(encoding="utf-8")
    rows = page.partition(f"| {heading} | Change |\n")[2].partition("\n\n")[0].splitlines()
    return {name for row in rows for name in re.findall("`(.+?)`", row.split("|")[1])}


def calls(source, *functions):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in functions:
            yield node


def changed_by_hand(source):
    """What the source assigns to in another library, and any import that could do so."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            name = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if name.startswith(("unittest.mock", "allennlp_t5heads.patches.mechanism")):
                yield name
            elif not name.startswith("allennlp_t5heads"):
                first = alias.name.partition(".")[0]
                imported[alias.asname or first] = name if alias.name == first else first
    stores = [n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
    for node in [*stores, *(call.args[0] for call in calls(source, "setattr"))]:
        path = []
        while isinstance(node, ast.Attribute):
            node, path = node.value, [node.attr, *path]
        if getattr(node, "id", None) in imported:
            yield ".".join([imported[node.id], *path])


def test_every_way_to_change_a_library_is_seen():
    source = "import a.b\nfrom c import d as e\nfrom unittest import mock\n"
    source += "a.b.x = own.y = 1\ndef f(): setattr(e, 'z', 2)"
    assert sorted(changed_by_hand(source)) == ["a.b.x", "c.d", "unittest.mock"]


def test_nothing_outside_patches_changes_a_library():
    found = {
        f"{path.name}: {name}"
        for path in SOURCES
        for name in changed_by_hand(path.read_text(encoding="utf-8"))
        if not SETTINGS.match(name) and not (path.parent == PATCHES and "mechanism" in name)
    }
    # The deferral acts before the package can be imported.
    deferral = "allennlp_t5heads_deferral.py: builtins.__import__"
    assert found == {deferral, "mechanism.py: unittest.mock"}


def test_the_table_lists_every_patch_and_loan():
    sources = [path.read_text(encoding="utf-8") for path in PATCHES.glob("*.py")]
    names = {call.args[0].value for source in sources for call in calls(source, "patch", "lend")}
    assert table("Attribute") == names | {"builtins.__import__"}


def test_the_table_lists_every_name_that_is_registered_again():
    stock = set()
    for package in ("allennlp", "allennlp_models"):
        for path in Path(sys.modules[package].__file__).parent.rglob("*.py"):
            text = path.read_text(encoding="utf-8")
            stock.update(re.findall(r'^@(\w+)\.register\(\s*"([^"]+)"', text, re.M))
    again = {
        name
        for base, names in Registrable._registry.items()
        for name, (cls, _) in names.items()
        if (base.__name__, name) in stock and cls.__module__.startswith("allennlp_t5heads")
    }
    assert table("Name") == again


class Library:
    def plain(self, text, times=1):
        return text * times

    @classmethod
    def of_class(cls, text, times=1):
        return text * times

    @staticmethod
    def static(text, times=1):
        return text * times


@pytest.mark.parametrize("method", ["plain", "of_class", "static"])
def test_patches_stack_and_keep_the_kind_of_method(method, monkeypatch):
    monkeypatch.setitem(sys.modules, "library", Library)
    with lend(f"library.{method}", vars(Library)[method]):
        patch(f"library.{method}", lambda stock, *args, **keys: stock(*args, **keys).upper())
        patch(f"library.{method}", lambda stock, *args, **keys: stock(*args, **keys) + "c")
        assert getattr(Library(), method)("ab", times=2) == "ABABc"
    assert getattr(Library(), method)("ab") == "ab"
