"""The property tests once more, under the address and undefined-behaviour sanitizers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from allennlp_t5heads.engine import library
from support import engine_builds


@pytest.mark.skipif(sys.platform != "linux", reason="gcc's sanitizers are preloaded as on Linux")
def test_the_quickest_kernels_touch_only_their_own_memory(tmp_path):
    kernels = library.available()[0]
    flags = "-O0 -shared -fPIC -fsanitize=address,undefined -fno-sanitize-recover=all "
    path = engine_builds.build(
        kernels, tmp_path / "engine.so", flags + engine_builds.INSTRUCTIONS[kernels]
    )
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")  # The second lets the first see torch's exceptions.
    ]
    settings = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-qsx",
            Path(__file__).with_name("test_against_modules.py"),
        ],
        env={**os.environ, **settings, "TEST_ENGINE": str(path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr
