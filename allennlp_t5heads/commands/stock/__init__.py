"""AllenNLP's own commands, with the same flags, behind our guards for inputs and outputs."""

import argparse
import traceback
from types import ModuleType

from allennlp import commands
from allennlp.commands import Subcommand

from allennlp_t5heads.commands.stock import archives, config, evaluate, predict, train  # noqa: F401


def _replace(name: str, module: ModuleType) -> None:
    """Have the command call `module.run`, which finds AllenNLP's function in `args.stock_run`."""

    @Subcommand.register(name, exist_ok=True)
    class Replacement(Subcommand.by_name(name)):  # type: ignore[misc]
        def add_subparser(self, parser: argparse._SubParsersAction) -> argparse.ArgumentParser:
            command = super().add_subparser(parser)
            command.set_defaults(func=module.run, stock_run=command.get_default("func"))
            if hasattr(module, "add_arguments"):
                module.add_arguments(command)
            return command


def _restart_if_already_parsed() -> None:
    """Without the start-up hook, AllenNLP has chosen its own function before it imports us."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals is vars(commands) and "args" in frame.f_locals:
            frame.f_locals["args"].func = lambda args: commands.main("allennlp")


_restart_if_already_parsed()
_replace("train", train)
_replace("predict", predict)
_replace("evaluate", evaluate)
for _name in ("find-lr", "build-vocab", "count-instances"):
    _replace(_name, config)
