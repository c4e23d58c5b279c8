"""Answer each line of a text file with one line, or each row of a table in a new column.

A table is a CSV, TSV, JSON Lines, Parquet or Excel file. Text may be of any length, gzipped,
or - for standard input. Outputs keep its order.
An option that is left out comes from the archive, if it sets one.
"""

import argparse
import json
import logging
import os
import sys
from functools import partial
from typing import Any, Dict, Iterator, List, NoReturn, Optional, TextIO

from allennlp_t5heads.answers import Answer
from allennlp_t5heads.commands import answering, options
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, extension, read_lines
from allennlp_t5heads.data.pairs import Pair
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.data.table_output import JSON_EXTENSIONS, holds_rows, write_records
from allennlp_t5heads.decoding.options import OPTIONS, SearchOptions
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import TRANSFORMERS_NAMES

_FLAG_FORMS: Dict[type, Dict[str, Any]] = {
    list: {"nargs": "+", "action": "extend", "metavar": "TEXT"},
    dict: {"metavar": "FILE_OR_JSON"},
    str: {"metavar": "TEXT"},
}

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    parser.add_argument(
        "input", metavar="INPUT", help="a table, or one text a line; - is standard input"
    )
    options.add_line_output(parser, "with scores, and the n-best list")
    parser.add_argument("--encoding", default=DEFAULT_ENCODING, help="the input's encoding")
    parser.add_argument("--part", help="the part of the model's task that the input is for")
    options.add_split(parser)
    options.add_precision_and_limit(parser)
    parser.add_argument(
        "--keep-sentinels", action="store_true", help="leave <extra_id_N> tokens in the text"
    )
    answering.add_table_flags(parser)
    search = parser.add_argument_group("the search")
    for name, option in OPTIONS.items():
        kind, meaning = option.metadata["kind"], option.metadata["help"]
        search.add_argument(
            options.as_flag(name),
            help=f"{meaning} (default = {option.default})" if option.default else meaning,
            **_FLAG_FORMS.get(kind.type, {"type": kind.type, "metavar": "N"}),
        )
    for name in TRANSFORMERS_NAMES.keys() - OPTIONS.keys():
        refuse = partial(_refuse_for, options.as_flag(TRANSFORMERS_NAMES[name]))
        search.add_argument(options.as_flag(name), type=refuse, help=argparse.SUPPRESS)
    search.add_argument(
        "--target-prefix-file", metavar="FILE", help="target prefixes, one for each input line"
    )
    search.add_argument(
        "--generation-config",
        action="store_true",
        help="start from the checkpoint's generation_config.json",
    )


def _refuse_for(our_flag: str, value: str) -> NoReturn:
    raise argparse.ArgumentTypeError(f"that is transformers' name. Write {our_flag} {value}.")


def run(args: argparse.Namespace) -> None:
    given = {name: getattr(args, name) for name in OPTIONS}
    schema_file = None if (args.json_schema or "{").lstrip()[:1] == "{" else args.json_schema
    if schema_file is not None:
        given["json_schema"] = "\n".join(read_lines(schema_file, DEFAULT_ENCODING))
    SearchOptions().updated(**given)  # Bad flags and a bad file should not wait for the model.
    prefixes = _prefix_for_each_line(args, given)
    has_rows = holds_rows(args.input)
    writes_table = (has_rows or holds_rows(args.output)) and not args.json
    _check_files(args)

    # A table is written to a path, and lines to a stream.
    destination: Any = options.output_path if writes_table else options.line_output
    with destination(args, [args.input, args.target_prefix_file, schema_file]) as output:
        predictor = options.load_predictor(args)
        reader, model = predictor.reader, predictor.model
        settings = model.search_options(generation_config=args.generation_config, **given)
        if settings.n_best > 1 and not args.json:
            raise InputError(f"n_best is {settings.n_best}, but a line holds one text. Add --json.")
        if args.part is not None and args.part not in reader.task.parts:
            names = ", ".join(reader.task.parts) or "none"
            raise InputError(f"--part is {args.part!r}, but the model's parts are: {names}.")
        if args.part is not None and args.prefix is not None:
            parts = reader.keys["parts"]
            parts[args.part]["source_prefix"] = args.prefix
            reader = predictor.reader = reader.updated(parts=parts)
        reader = _for_this_table(reader, args) if has_rows else reader
        # A line that the task cannot read should cost no work.
        count = None if args.input == "-" else sum(1 for _ in _pairs(args, reader))
        if prefixes is not None and count not in (None, len(prefixes)):
            raise InputError(
                f"{args.input} has {count} lines, but {len(prefixes)} target prefixes."
            )

        lines = (
            list(read_lines(args.input, args.encoding)) if writes_table and not has_rows else None
        )
        unused = None if prefixes is None else iter(prefixes)
        is_typed = args.input == "-" and sys.stdin.isatty()
        pairs = _pairs(args, reader, lines)
        found = answering.answers(predictor, pairs, settings, count, unused, is_typed)
        if lines is not None:
            cells = zip(map(answering.as_cell, found), lines)
            write_records(output, (({"source": line}, cell) for cell, line in cells))
        elif writes_table:
            answering.write_answered(output, args.input, reader, found, args.part)
        else:
            _print_lines(found, args.json, output)
        # Standard input could not be counted beforehand.
        if prefixes and unused and next(unused, None) is not None:
            raise InputError(f"The input has fewer lines than its {len(prefixes)} target prefixes.")
    model.notices.report()


def _check_files(args: argparse.Namespace) -> None:
    if args.json and holds_rows(args.output) and extension(args.output) not in JSON_EXTENSIONS:
        raise InputError(f"--json writes JSON Lines, but {args.output} names a table. Drop one.")
    if holds_rows(args.input):
        if not os.path.isfile(args.input):
            raise InputError(f"{args.input} cannot be read: there is no such file.")
        return
    for flag in answering.TABLE_FLAGS:
        if getattr(args, flag) is not None:
            raise InputError(
                f"{options.as_flag(flag)} is for a table, but {args.input} is read as one text "
                "a line. A table's name ends in .csv, .tsv, .jsonl, .parquet or .xlsx."
            )
    for _ in read_lines(args.input, args.encoding) if args.input != "-" else ():
        pass


def _for_this_table(reader: T5HeadsReader, args: argparse.Namespace) -> T5HeadsReader:
    """Of how the training files were laid out, only a column's name says anything of this one."""
    own = reader.parts[args.part or reader.parts.default]
    keys = dict.fromkeys(["source_suffix", "target_suffix", "quoting", "sheet"])
    if not (own.fields or isinstance(own.format.source_field, str)):
        keys["target_field"] = None  # or the column beside it would pass for the source
    if isinstance(own.format.source_field, int):
        keys["source_field"] = None
    return answering.table_reader(reader, args, encoding=args.encoding, strict=True, **keys)


def _pairs(
    args: argparse.Namespace, reader: T5HeadsReader, lines: Optional[List[str]] = None
) -> Iterator[Pair]:
    if holds_rows(args.input):
        return reader.pairs(args.input if args.part is None else {args.part: args.input})
    numbered = enumerate(read_lines(args.input, args.encoding) if lines is None else lines, 1)
    return (reader.to_pair(line, args.input, number, args.part) for number, line in numbered)


def _prefix_for_each_line(args: argparse.Namespace, given: Dict[str, Any]) -> Optional[List[str]]:
    """Takes them out of `given`, where a single prefix stays, to serve every line."""
    listed, given["target_prefixes"] = given["target_prefixes"], None
    if args.target_prefix_file is not None:
        if listed:
            raise InputError("Give --target-prefixes or --target-prefix-file, not both.")
        return list(read_lines(args.target_prefix_file, args.encoding))
    if listed and len(listed) == 1:
        given["target_prefixes"], listed = listed[0], None
    return listed


def _print_lines(found: Iterator[Answer], as_json: bool, output: TextIO) -> None:
    """A line break in a text would shift every later line."""
    broken = []
    for number, answer in enumerate(found, 1):
        text = _as_json(answer) if as_json else answer.outputs[0].text
        line = text if as_json else " ".join(text.splitlines())
        broken += [number] * (line != text)
        print(line, file=output, flush=True)
    if broken:
        logger.warning(
            f"{len(broken)} output(s) had line breaks, which became spaces, first on line "
            f"{broken[0]}. To keep them, add --json, or name a table as --output."
        )


def _as_json(answer: Answer) -> str:
    n_best = [output._asdict() for output in answer.outputs]
    label = {} if answer.label is None else {"predicted_label": answer.label}
    return json.dumps({**n_best[0], **label, "n_best": n_best}, ensure_ascii=False)
