"""A wheel and a git URL, each installed away from the checkout into an environment of its own."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from allennlp_t5heads.engine import library

CHECKOUT = Path(__file__).parents[1]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
# One process for several commands, because each start costs seconds.
RUN_COMMANDS = """
import json, sys
from allennlp.commands import main
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    main()
print(sys.modules["allennlp_t5heads.engine.library"].chosen_library().calls._name)
"""


def run(*command, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, encoding="utf-8", **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder).as_posix() for path in paths}


def install(requirement, folder, **variables):
    """Returns the new environment's site-packages. It borrows the dependencies of this one."""
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "install", *OFFLINE, "--no-compile"]
    site = next(folder.glob("lib/*/site-packages"))
    run(*pip, "--target", site, requirement, env={**os.environ, **variables})
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return site


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that building leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("source")
    for path in CHECKOUT.iterdir():
        if path.is_file() and path.name != ".git":  # In a worktree, that leads to the repository.
            shutil.copy(path, copy)
    for name in ("allennlp_t5heads", "training_configs"):
        shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("*.so"))
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(source, folder / "source")
    # Optimising takes nine tenths of the time, and the other tests run the builds of `make setup`.
    (folder / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0\n')
    (folder / "cc").chmod(0o755)
    pip = [sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, folder / "source"]
    run(*pip, env={**os.environ, "CC": str(folder / "cc")})
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def needed_files(source):
    package = files_under(source / "allennlp_t5heads")
    configs = {f"training_configs/{name}" for name in files_under(source / "training_configs")}
    inside = {f"allennlp_t5heads/{name}" for name in package | configs}
    return inside | {f"allennlp_t5heads{end}" for end in (".pth", "_hook.py", "_deferral.py")}


@pytest.mark.parametrize(
    "version, system, machine, answer",
    [
        ((3, 9), "Linux", "x86_64", "classic"),
        ((3, 14), "Darwin", "arm64", "current"),
        ((3, 15), "Linux", "x86_64", "PYTHON=python3.14"),
        ((3, 9), "Darwin", "arm64", "PYTHON=python3.14"),
        ((3, 12), "Darwin", "x86_64", "PYTHON=python3.10"),
    ],
)
def test_make_setup_chooses_a_stack_or_stops_at_once(tmp_path, version, system, machine, answer):
    shutil.copytree(CHECKOUT / ".ci", tmp_path / ".ci")
    for name in ("Makefile", "setup.py", "allennlp_t5heads.pth"):
        shutil.copy(CHECKOUT / name, tmp_path)
    (tmp_path / "pretend.py").write_text(
        "import platform, sys\n"
        f"platform.system, platform.machine = lambda: {system!r}, lambda: {machine!r}\n"
        f"sys.version_info = {version}\n"
        "exec(open(sys.argv[1]).read())"
    )
    if answer.startswith("PYTHON"):
        make = ["make", "setup", f"PYTHON={sys.executable} pretend.py"]
        result = subprocess.run(make, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode and f"make setup {answer}\n" in result.stderr
        assert not (tmp_path / ".venv").exists()
    else:
        assert run(sys.executable, "pretend.py", ".ci/stack.py", cwd=tmp_path).strip() == answer


def test_a_wheel_holds_the_hook_the_configs_and_every_file_of_the_package(wheel, needed_files):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    built = {Path(name).name.partition(".")[0] for name in names - needed_files}
    assert names > needed_files and set(library.available()) <= built <= set(library.KERNELS)
    assert "-cp38-abi3-" in wheel.name


def test_a_git_url_installs_and_predicts_without_a_compiler(
    source, needed_files, tiny_checkpoint, tmp_path
):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "All")
    site = install(f"git+{source.as_uri()}", tmp_path / "venv", CC="no-such-compiler")
    assert files_under(site) >= needed_files and not list(site.rglob("*.so"))
    generate = ["-m", "allennlp", "t5heads", "generate", tiny_checkpoint, "-"]
    result = subprocess.run(
        [tmp_path / "venv" / "bin" / "python", *generate, "--choices", "Ein Hund"],
        input="A dog.\nThe dog.\n",
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=ENVIRONMENT,
    )
    assert result.stdout == "Ein Hund\n" * 2
    assert result.stderr.count("engine is not built") == 1 and "Install gcc" in result.stderr


def test_an_installed_wheel_trains_from_a_shipped_config_and_predicts(
    wheel, tiny_checkpoint, pairs_file, tmp_path
):
    site = install(wheel, tmp_path / "venv")
    (tmp_path / "in.jsonl").write_text('{"source": "Good morning."}\n')
    brief = json.dumps({"trainer.num_epochs": 1, "model.beam_search.max_steps": 4})
    commands = [
        ["t5heads", "configs", "configs"],
        ["train", "configs/finetune.jsonnet", "-s", "run", "-o", brief],
        ["predict", "run/model.tar.gz", "in.jsonl", "--output-file", "out.jsonl"],
    ]
    data = {"MODEL": str(tiny_checkpoint), "TRAIN": str(pairs_file), "DEV": str(pairs_file)}
    python = tmp_path / "venv" / "bin" / "python"
    printed = run(
        python, "-c", RUN_COMMANDS, json.dumps(commands), cwd=tmp_path, env={**ENVIRONMENT, **data}
    )
    assert Path(printed.splitlines()[-1]).parent == site / "allennlp_t5heads" / "engine"
    prediction = json.loads((tmp_path / "out.jsonl").read_text(encoding="utf-8"))
    assert 1 <= len(prediction["predictions"]) <= 4
