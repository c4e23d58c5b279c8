"""`allennlp evaluate`, which prints its scores and can write a line for each example."""

import argparse
import json
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Dict, Iterator, List, Optional
from unittest import mock

from allennlp.commands import evaluate
from allennlp.evaluation.serializers import serializers
from allennlp.training.util import get_batch_size
from tqdm import tqdm

from allennlp_t5heads.commands.stock.config import check_counts
from allennlp_t5heads.commands.stock.shared import files_read, open_model, output_file
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import refuse_to_overwrite
from allennlp_t5heads.model import T5HeadsModel
from allennlp_t5heads.training.examples import examples_in
from allennlp_t5heads.training.report import rounded

# For each output flag, the --auto-names that applies to it and the suffix that this gives.
_OUTPUTS = {
    "output_file": ("METRICS", ".outputs"),
    "predictions_output_file": ("PREDS", ".preds"),
    "examples_output_file": ("", ""),
}

# --predictions-output-file would otherwise hold \u escapes.
serializers.json = SimpleNamespace(dumps=partial(json.dumps, ensure_ascii=False))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--examples-output-file",
        help="for T5-family models: a file of JSON lines with each example's source, prediction "
        "and references (with commas between them, one for each input)",
    )


def run(args: argparse.Namespace) -> None:
    inputs = _data_paths(args.input_file)
    outputs = _output_names(args, inputs)
    archive = open_model(args)
    model, is_ours = archive.model, isinstance(archive.model, T5HeadsModel)
    if is_ours:
        check_counts(archive.config)
    elif args.examples_output_file:
        raise InputError("--examples-output-file needs a model of type t5heads or t5.")
    if args.batch_size:  # AllenNLP refuses a batch size beside a sampler.
        for loader in ("data_loader", "validation_data_loader"):
            (archive.config.params.get(loader) or {}).pop("batch_sampler", None)
    reads = files_read(args, archive, inputs)
    for names in outputs.values():
        for name in filter(Path.is_file, names):
            refuse_to_overwrite(name, reads)

    for index, data_path in enumerate(inputs):
        flags = {**vars(args), "input_file": json.dumps(data_path), "auto_names": "NONE"}
        with ExitStack() as stack:
            for flag, names in outputs.items():
                flags[flag] = str(stack.enter_context(output_file(names[index], reads)))
            if is_ours:
                stack.enter_context(_following(model, flags["examples_output_file"]))
            stack.enter_context(mock.patch.object(evaluate, "load_archive", return_value=archive))
            metrics = args.stock_run(argparse.Namespace(**flags))
        if is_ours:
            if len(inputs) > 1:
                print(f"{data_path}:")
            _print_scores(metrics, model.text_metrics.signatures if model.text_metrics else {})


@contextmanager
def _following(model: T5HeadsModel, examples_file: Optional[str]) -> Iterator[None]:
    """Count the examples that the evaluator gives the model, and write them if asked."""
    with ExitStack() as stack:
        bar = stack.enter_context(tqdm(unit=" examples", leave=False, disable=None))
        file = None
        if examples_file:
            file = stack.enter_context(open(examples_file, "w", encoding="utf-8"))
        forward = model.forward

        def follow(**batch: Any) -> Dict[str, Any]:
            output = forward(**batch)
            if "target_tokens" in batch:  # or this is the search that `examples_in` asks for
                bar.update(get_batch_size(batch["source_tokens"]))
                for example in examples_in(model, batch, output) if file else ():
                    print(json.dumps(example, ensure_ascii=False), file=file)
            return output

        stack.enter_context(mock.patch.object(model, "forward", follow))
        yield


def _print_scores(metrics: Dict[str, float], signatures: Dict[str, str]) -> None:
    width = max(map(len, metrics), default=0)
    for name, score in metrics.items():
        kind = name.rpartition("_")[2]  # A part's name may come first.
        signature = signatures.get(name) or signatures.get("rouge" if "rouge" in kind else kind, "")
        print(f"{name:<{width}}  {rounded(name, score):>8}  {signature}".rstrip())


def _data_paths(argument: str) -> List[Any]:
    """AllenNLP takes JSON values or plain paths, with commas between them."""
    try:
        return json.loads(f"[{argument}]")
    except ValueError:
        return argument.split(",")


def _output_names(args: argparse.Namespace, inputs: List[Any]) -> Dict[str, List[Path]]:
    """For each output flag that was given, one file for each input."""
    outputs = {}
    for flag, (kind, suffix) in _OUTPUTS.items():
        given: Optional[str] = getattr(args, flag)
        if given is None:
            continue
        names = [Path(name) for name in given.split(",")]
        if suffix and args.auto_names in (kind, "ALL"):
            names = [Path(path).with_suffix(suffix) for path in inputs if isinstance(path, str)]
        if len(names) != len(inputs):
            raise InputError(f"--{flag.replace('_', '-')} needs one name for each input file.")
        outputs[flag] = names
    files = [n.resolve() for names in outputs.values() for n in names if not n.is_char_device()]
    if len(set(files)) < len(files):
        raise InputError("Two outputs have the same name. Give each its own.")
    return outputs
