"""`allennlp evaluate`, which prints its scores and can write a line for each example."""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Dict, List, Optional
from unittest import mock

from allennlp.commands import evaluate

from allennlp_t5heads.commands.stock.shared import files_read, open_model, output_file
from allennlp_t5heads.errors import InputError


def run(args: argparse.Namespace) -> Dict[str, Any]:
    inputs = _data_paths(args.input_file)
    outputs = _output_names(args, inputs)
    archive = open_model(args)
    reads = files_read(args, archive, inputs)
    with ExitStack() as stack:
        staged = {
            flag: ",".join(str(stack.enter_context(output_file(name, reads))) for name in names)
            for flag, names in outputs.items()
        }
        stack.enter_context(mock.patch.object(evaluate, "load_archive", return_value=archive))
        metrics = evaluate.evaluate_from_args(
            argparse.Namespace(**{**vars(args), **staged, "auto_names": "NONE"})
        )
    return metrics


def _data_paths(argument: str) -> List[Any]:
    """AllenNLP takes JSON values or plain paths, with commas between them."""
    try:
        return json.loads(f"[{argument}]")
    except ValueError:
        return argument.split(",")


def _output_names(args: argparse.Namespace, inputs: List[Any]) -> Dict[str, List[Path]]:
    """For each output flag that was given, one file for each input."""
    outputs = {}
    kinds = {"output_file": ("METRICS", ".outputs"), "predictions_output_file": ("PREDS", ".preds")}
    for flag, (kind, suffix) in kinds.items():
        given: Optional[str] = getattr(args, flag)
        if given is None:
            continue
        names = [Path(name) for name in given.split(",")]
        if args.auto_names in (kind, "ALL"):
            names = [Path(path).with_suffix(suffix) for path in inputs if isinstance(path, str)]
        if len(names) != len(inputs):
            raise InputError(f"--{flag.replace('_', '-')} needs one name for each input file.")
        outputs[flag] = names
    files = [n.resolve() for names in outputs.values() for n in names if not n.is_char_device()]
    if len(set(files)) < len(files):
        raise InputError("Two outputs have the same name. Give each its own.")
    return outputs
