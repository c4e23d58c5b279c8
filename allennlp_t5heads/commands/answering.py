"""What `generate` and `predict` share to answer a long input, and to write it as a table."""

import argparse
from itertools import islice
from typing import Any, Iterable, Iterator, Optional

from tqdm import tqdm

from allennlp_t5heads.answers import Answer
from allennlp_t5heads.data.lines import chunks
from allennlp_t5heads.data.pairs import Pair
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.data.table_output import write_table
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.sampling import Seeds
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.layers.batches import WINDOW_BATCHES
from allennlp_t5heads.predictor import T5HeadsPredictor

TABLE_FLAGS = ("source_field", "sheet", "quoting")


def add_table_flags(parser: argparse.ArgumentParser) -> None:
    table = parser.add_argument_group("a table")
    table.add_argument(
        "--source-field",
        metavar="FIELD",
        type=lambda text: int(text) if text.isdecimal() else text,
        help="the sources' column: its name, its number from 0, or a JSON path",
    )
    table.add_argument("--sheet", help="a workbook's sheet, if several could be meant")
    table.add_argument(
        "--quoting", choices=["true", "false"], help="whether a TSV file has CSV-style quotes"
    )


def table_reader(reader: T5HeadsReader, args: argparse.Namespace, **keys: Any) -> T5HeadsReader:
    """The reader with these `keys`, and over them the flags."""
    if args.source_field is not None:
        keys.update(source_field=args.source_field, fields_required=True)
    if args.sheet is not None:
        keys["sheet"] = args.sheet
    if args.quoting is not None:
        keys["quoting"] = args.quoting == "true"
    return reader.with_every_part(**keys) if keys else reader


def answers(
    predictor: T5HeadsPredictor,
    pairs: Iterable[Pair],
    settings: SearchOptions,
    count: Optional[int] = None,
    prefixes: Optional[Iterator[str]] = None,
    is_typed: bool = False,
) -> Iterator[Answer]:
    """Answers in order, with a progress bar. `prefixes` has a target prefix for each pair."""
    size, seeds = 1 if is_typed else WINDOW_BATCHES * settings.batch_size, Seeds()
    with tqdm(unit=" lines", total=count, mininterval=1, smoothing=0, disable=None) as progress:
        for window in chunks(pairs, size, lambda pair: len(pair.source)):
            if prefixes is not None:
                settings = settings.updated(target_prefixes=list(islice(prefixes, len(window))))
            asked = predictor.questions(window, settings)
            yield from predictor.model.answer(asked, progress.update, seeds)


def as_cell(answer: Answer) -> Any:
    """A label is written as the data stores it, so that the two columns compare."""
    return answer.outputs[0].text if answer.label is None else answer.label


def write_answered(
    output: Optional[PathLike],
    path: str,
    reader: T5HeadsReader,
    found: Iterable[Answer],
    part: Optional[str] = None,
) -> None:
    """The table at `path` again, with what was `found` for the reader's pairs."""
    own = reader.parts[part or reader.parts.default]
    write_table(output, path, own.format, own.fields, map(as_cell, found), bool(reader.task.parts))
