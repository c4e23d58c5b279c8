"""`allennlp predict`, in UTF-8, with an output file that appears only when it is whole."""

import argparse
import json
import sys
from contextlib import ExitStack, nullcontext
from typing import Iterator

from allennlp.commands import predict
from allennlp.common.file_utils import open_compressed
from allennlp.common.util import JsonDict
from allennlp.predictors import Predictor

from allennlp_t5heads.commands import terminal
from allennlp_t5heads.commands.stock.shared import files_read, open_model, output_file
from allennlp_t5heads.errors import InputError


def run(args: argparse.Namespace) -> None:
    if args.silent and not args.output_file:
        raise InputError("--silent without --output-file would give no output. Add or drop one.")
    try:
        predictor_args = json.loads(args.predictor_args.strip() or "{}")
    except ValueError as error:
        raise InputError(f"--predictor-args is not JSON ({error}).") from error
    archive = open_model(args)
    predictor = Predictor.from_archive(
        archive, args.predictor, args.dataset_reader_choice, extra_args=predictor_args
    )
    manager = _Manager(
        predictor,
        args.input_file,
        output_file=None,
        batch_size=args.batch_size,
        print_to_console=not args.silent,
        has_dataset_reader=args.use_dataset_reader,
        multitask_head=args.multitask_head,
    )
    with ExitStack() as stack:
        if args.output_file:
            reads = files_read(args, archive, [args.input_file])
            path = stack.enter_context(output_file(args.output_file, reads, keep_unfinished=True))
            manager._output_file = stack.enter_context(open(path, "w", encoding="utf-8"))
        manager.run()


class _Manager(predict._PredictManager):
    def _get_json_data(self) -> Iterator[JsonDict]:
        """As AllenNLP reads them, but an error names its line."""
        name = self._input_file
        if name == "-":
            terminal.use_utf8(sys.stdin)
        with nullcontext(sys.stdin) if name == "-" else open_compressed(name) as lines:
            try:
                for number, line in enumerate(lines, 1):
                    if not line.isspace():
                        yield self._parse(line, f"{name}, line {number}")
            except UnicodeError as error:
                raise InputError(f"{name} is not UTF-8 ({error}). Save it as UTF-8.") from error
            except EOFError as error:
                raise InputError(f"{name} is cut short ({error}).") from error

    def _parse(self, line: str, place: str) -> JsonDict:
        try:
            return self._predictor.load_line(line)
        except (InputError, ValueError, RecursionError) as error:
            raise InputError(f"{place}: {error}") from error
