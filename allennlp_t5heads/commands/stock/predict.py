"""`allennlp predict`, in UTF-8, with an output file that appears only when it is whole."""

import argparse
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Iterable, Iterator, Optional

from allennlp.commands import predict
from allennlp.common.file_utils import open_compressed
from allennlp.common.util import JsonDict
from allennlp.predictors import Predictor
from tqdm import tqdm

from allennlp_t5heads.answers import Answer
from allennlp_t5heads.commands import answering, terminal
from allennlp_t5heads.commands.stock.shared import files_read, open_model, output_file
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, extension, read_lines
from allennlp_t5heads.data.records import json_form
from allennlp_t5heads.data.table_output import JSON_EXTENSIONS, holds_rows, write_records
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import WINDOW_BATCHES
from allennlp_t5heads.model import T5HeadsModel
from allennlp_t5heads.predictor import T5HeadsPredictor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = parser._option_string_actions["--batch-size"]
    action.default = None
    action.help = (
        f"inputs at a time (default = {SearchOptions.batch_size} for the t5heads predictor, or "
        "its model's beam_search.batch_size; 1 for other predictors)"
    )
    answering.add_table_flags(parser)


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
    writes_table = _use_table_flags(args, predictor)
    manager = _Manager(
        predictor,
        args.input_file,
        output_file=None,
        batch_size=_inputs_per_call(args, predictor),
        print_to_console=not args.silent,
        has_dataset_reader=args.use_dataset_reader,
        multitask_head=args.multitask_head,
    )
    with ExitStack() as stack:
        if args.output_file:
            reads = files_read(args, archive, [args.input_file])
            path = stack.enter_context(output_file(args.output_file, reads))
            if writes_table:
                return _write_table(args, manager, path)
            manager._output_file = stack.enter_context(open(path, "w", encoding="utf-8"))
        else:
            terminal.end_with_reader()
        if args.silent and isinstance(archive.model, T5HeadsModel):
            manager.bar = stack.enter_context(tqdm(unit=" lines", leave=False, disable=None))
        manager.run()


def _use_table_flags(args: argparse.Namespace, predictor: Predictor) -> bool:
    """Has a table read as one. Returns whether the output is a table too."""
    has_flags = any(getattr(args, flag) is not None for flag in answering.TABLE_FLAGS)
    if type(predictor) is not T5HeadsPredictor:
        if has_flags:
            raise InputError("--source-field, --sheet and --quoting need the t5heads predictor.")
        return False
    writes_table = _is_table(args.output_file)
    path = os.path.expanduser(args.input_file)
    is_json = extension(path) in JSON_EXTENSIONS and os.path.isfile(path)
    if not args.use_dataset_reader:
        is_whole = is_json and json_form(path, DEFAULT_ENCODING) != "lines"
        args.use_dataset_reader = is_whole or _is_table(path)
    keys = {"strict": True} if writes_table else {}
    predictor.reader = answering.table_reader(predictor.reader, args, **keys)
    if has_flags or isinstance(predictor._dataset_reader, type(predictor.reader)):
        predictor._dataset_reader = predictor.reader
    return writes_table


def _is_table(path: Optional[str]) -> bool:
    return holds_rows(path) and extension(path or "") not in JSON_EXTENSIONS


def _write_table(args: argparse.Namespace, manager: "_Manager", output: Path) -> None:
    predictor: Any = manager._predictor
    reader, path = predictor.reader, os.path.expanduser(args.input_file)

    def answered(pairs: Iterable[Any], count: int) -> Iterator[Answer]:
        for answer in answering.answers(predictor, pairs, predictor.model.search_options(), count):
            if not args.silent:
                print("prediction: ", answering.as_cell(answer))
            yield answer

    if holds_rows(path) and os.path.isfile(path):
        (summary,) = reader.summarize(path)
        answering.write_answered(output, path, reader, answered(reader.pairs(path), summary.pairs))
        return
    if args.use_dataset_reader:  # text, or several files
        pairs = list(reader.pairs(path))
        records = [{"source": pair.source, **(pair.carried or {})} for pair in pairs]
    else:
        records = list(manager._get_json_data())
        pairs = list(map(reader.to_pair, records))
    found = enumerate(answered(pairs, len(pairs)))
    write_records(output, ((records[index], answering.as_cell(answer)) for index, answer in found))


def _inputs_per_call(args: argparse.Namespace, predictor: Predictor) -> int:
    """Our own predictor gets many batches at once, and its search is told the size of one."""
    model = predictor._model
    # A subclass may treat what it is handed as one batch, or know only single inputs.
    is_ours = type(predictor) is T5HeadsPredictor and type(model).forward is T5HeadsModel.forward
    if not is_ours or (args.input_file == "-" and sys.stdin.isatty()):
        return args.batch_size or 1
    settings = model.search_settings
    settings.batch_size = args.batch_size or settings.batch_size or SearchOptions.batch_size
    return 1 if settings.batch_size == 1 else WINDOW_BATCHES * settings.batch_size


class _Manager(predict._PredictManager):
    bar: Optional[tqdm] = None

    def _maybe_print_to_console_and_file(self, *args: Any) -> None:
        super()._maybe_print_to_console_and_file(*args)
        if self.bar is not None:
            self.bar.update()

    def _get_json_data(self) -> Iterator[JsonDict]:
        """As AllenNLP reads them, but an error names its line."""
        for number, line in enumerate(self._lines(), 1):
            if line.strip():
                try:
                    record = self._predictor.load_line(line)
                except (InputError, ValueError, RecursionError) as error:
                    raise InputError(f"{self._input_file}, line {number}: {error}") from error
                if type(self._predictor) is T5HeadsPredictor:
                    self._predictor.reader.to_pair(record, self._input_file, number)
                yield record

    def _lines(self) -> Iterator[str]:
        name = self._input_file
        is_plain = "://" not in name and not name.endswith((".bz2", ".lzma", ".xz"))
        if is_plain and isinstance(self._predictor._model, T5HeadsModel):
            yield from read_lines(os.path.expanduser(name))
        elif name == "-":
            terminal.use_utf8(sys.stdin)
            yield from sys.stdin
        else:
            with open_compressed(name) as lines:
                yield from lines
