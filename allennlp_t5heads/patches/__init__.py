"""Every change that we make to another library, in memory only. docs/install.md lists them."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

from allennlp_t5heads_hook import is_our_command

INSTALL_COMMAND = "pip install --no-deps allennlp==2.10.1 allennlp-models==2.10.1"

for _package in ("allennlp", "allennlp_models"):
    if find_spec(_package) is None:
        raise ImportError(f"allennlp_t5heads needs {_package}. Run: {INSTALL_COMMAND}")

if is_our_command() and "allennlp.commands" in sys.modules:
    # The hook is off, so the command has already chosen a function without our guards.
    os.execv(sys.executable, [sys.executable, "-m", "allennlp_t5heads", *sys.argv[1:]])

import_module(f"{__name__}.repairs")  # Only after these can all of AllenNLP be imported.
import_module(f"{__name__}.extensions")
