"""The start-up hook, in real Pythons. Stand-ins replace the slow imports that it watches for."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture
def site(tmp_path):
    """A site-packages folder with the real hook, and packages that only say their names."""
    for name in (
        "allennlp_t5heads.pth",
        "allennlp_t5heads_hook.py",
        "allennlp_t5heads_deferral.py",
    ):
        shutil.copy(CHECKOUT / name, tmp_path)
    for package in ("allennlp", "allennlp_models", "allennlp_models/lm", "allennlp_t5heads"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("print(__name__)")
    return tmp_path


def printed(site, code, before="", **env):
    program = f"import site, sys\n{before}\nsite.addsitedir({str(site)!r})\n{code}"
    environment = {**os.environ, "ALLENNLP_T5HEADS_AUTOLOAD": "1", **env}
    result = subprocess.run(
        [sys.executable, "-I", "-S", "-c", program], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_the_plugin_follows_allennlp(site):
    assert printed(site, "import allennlp") == ["allennlp", "allennlp_t5heads"]


def test_the_plugin_comes_before_any_part_of_allennlp_models(site):
    order = printed(site, "import allennlp_models.lm")
    assert order == ["allennlp_models", "allennlp_t5heads", "allennlp_models.lm"]


def test_a_variable_turns_it_off(site):
    assert printed(site, "import allennlp", ALLENNLP_T5HEADS_AUTOLOAD="0") == ["allennlp"]


def test_start_up_reads_no_file_but_the_hook(site):
    code = "print(*set(sys.modules) - known - set(sys.builtin_module_names))"
    loaded = printed(site, code, before="import encodings.utf_8_sig; known = set(sys.modules)")
    assert set(loaded) - {"_bootlocale"} == {"allennlp_t5heads_hook"}  # the first is site's own


def test_looking_for_allennlp_loads_nothing(site):
    code = "import importlib.util; print(importlib.util.find_spec('allennlp').origin)"
    assert printed(site, code) == [str(site / "allennlp" / "__init__.py")]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("def (")])
def test_a_damaged_hook_leaves_python_working(site, damage):
    damage(site / "allennlp_t5heads_hook.py")
    assert printed(site, "import allennlp") == ["allennlp"]


def test_a_missing_allennlp_is_the_usual_error(site):
    shutil.rmtree(site / "allennlp")
    code = "try: import allennlp\nexcept ModuleNotFoundError as error: print(error.name)"
    assert printed(site, code) == ["allennlp"]


@pytest.mark.parametrize("setting, enabled", [("enable", "True"), ("disable", "False")])
def test_the_loader_and_the_garbage_collector_are_left_as_they_were(site, setting, enabled):
    code = f"import gc; gc.{setting}(); import allennlp as a; "
    code += "print(type(a.__loader__).__name__, gc.isenabled())"
    assert printed(site, code)[2:] == ["SourceFileLoader", enabled]


REPORT = """
import atexit, gc, sys
import allennlp
deferral = sys.modules.get("allennlp_t5heads_deferral")
print(bool(deferral and deferral.has_deferred), gc.get_freeze_count() > 1000)
atexit._run_exitfuncs()
print(gc.get_freeze_count() > 1000)
"""


@pytest.mark.parametrize(
    "line, is_deferred, is_frozen",
    [
        ("bin/allennlp predict", True, True),
        ("bin/allennlp train", False, True),
        ("-m allennlp predict", sys.version_info >= (3, 10), sys.version_info >= (3, 10)),
        ("bin/myapp predict", False, False),
        ("-m myapp predict", False, False),
        ("-m myapp allennlp predict", False, False),
    ],
)
def test_only_our_command_gets_the_quick_start_and_it_thaws(site, line, is_deferred, is_frozen):
    (site / "bin").mkdir()
    (site / "myapp").mkdir()
    (site / "myapp/__init__.py").write_text("import allennlp")
    for program in ("bin/allennlp", "bin/myapp", "allennlp/__main__.py", "myapp/__main__.py"):
        (site / program).write_text(REPORT)
    env = {**os.environ, "PYTHONPATH": str(site), "ALLENNLP_T5HEADS_AUTOLOAD": "1"}
    words = subprocess.check_output([sys.executable, *line.split()], cwd=site, env=env, text=True)
    assert words.split()[2:] == [str(is_deferred), str(is_frozen), "False"]


def test_the_package_says_how_to_install_allennlp():
    result = subprocess.run(
        [sys.executable, "-S", "-c", "import allennlp_t5heads"],
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    command = "pip install --no-deps allennlp==2.10.1 allennlp-models==2.10.1"
    assert result.stderr.splitlines()[-1].endswith(f"needs allennlp. Run: {command}")
