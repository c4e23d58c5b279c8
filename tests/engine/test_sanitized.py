"""The property tests once more, under the address and undefined-behaviour sanitizers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from allennlp_t5heads.engine import library
from support import engine_builds

# Under a sanitizer, AllenNLP's other libraries would take longer to import than the tests to run.
QUICK_PYTEST = """
import sys, allennlp_t5heads_deferral, pytest
with allennlp_t5heads_deferral.deferring():
    import allennlp_t5heads
sys.exit(pytest.main(["-qsx", sys.argv[1]]))
"""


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
    options = "detect_leaks=0:malloc_context_size=0"
    settings = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}
    result = subprocess.run(
        [sys.executable, "-c", QUICK_PYTEST, Path(__file__).with_name("test_against_modules.py")],
        env={**os.environ, **settings, "TEST_ENGINE": str(path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr
