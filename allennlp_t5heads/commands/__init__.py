"""`allennlp t5heads VERB`: each file here with a `run` function is one verb."""

import argparse
import importlib
import pkgutil
import sys
from functools import partial
from types import ModuleType
from typing import Callable, Iterator, Tuple

from allennlp.commands.subcommand import Subcommand

from allennlp_t5heads.commands import stock, terminal  # noqa: F401


@Subcommand.register("t5heads")
class T5HeadsCommand(Subcommand):
    def add_subparser(self, parser: argparse._SubParsersAction) -> argparse.ArgumentParser:
        summary = "Run, study, convert and shrink T5-family models."
        command = parser.add_parser(self.name, description=summary, help=summary)
        command.set_defaults(func=lambda args: command.print_help())
        verbs = command.add_subparsers(title="verbs", metavar="VERB")
        for name, module in _verbs():
            description = module.__doc__ or ""
            verb = verbs.add_parser(name, description=description, help=description.split("\n")[0])
            module.add_arguments(verb)
            verb.add_argument(
                "--include-package",
                action="append",
                default=[],
                metavar="PACKAGE",
                help="a package to import first, such as one that registers your own attention",
            )
            verb.set_defaults(func=partial(_run_readably, module.run))
        return command


def _verbs() -> Iterator[Tuple[str, ModuleType]]:
    for file in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{file.name}")
        if hasattr(module, "run"):
            yield file.name.rstrip("_").replace("_", "-"), module


def _run_readably(run: Callable, args: argparse.Namespace) -> None:
    terminal.use_utf8(sys.stdout)
    terminal.make_readable()
    run(args)
