"""AllenNLP's own commands, with the same flags, behind our guards for inputs and outputs."""

import argparse
from types import ModuleType

from allennlp.commands import Subcommand

from allennlp_t5heads.commands.stock import build_vocab, config, evaluate, predict, train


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


_replace("train", train)
_replace("predict", predict)
_replace("evaluate", evaluate)
_replace("build-vocab", build_vocab)
_replace("find-lr", config)
_replace("count-instances", config)
