"""Answer each line of a text file with one line.

The input may be of any length, gzipped, or - for standard input. Outputs keep its order.
An option that is left out comes from the archive, if it sets one.
"""

import argparse
import json
import sys
from itertools import islice
from typing import Any, Dict, Iterator, List, Optional

from tqdm import tqdm

from allennlp_t5heads.answers import Answer
from allennlp_t5heads.commands import options
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, chunks, read_lines
from allennlp_t5heads.data.pairs import Pair
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.decoding.options import OPTIONS, SearchOptions
from allennlp_t5heads.decoding.sampling import Seeds
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import WINDOW_BATCHES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    parser.add_argument("input", metavar="INPUT", help="one text a line; - is standard input")
    options.add_line_output(parser, "with scores, and the n-best list")
    parser.add_argument("--encoding", default=DEFAULT_ENCODING, help="the input's encoding")
    parser.add_argument("--part", help="the part of the model's task that the input is for")
    options.add_precision_and_limit(parser)
    parser.add_argument(
        "--keep-sentinels", action="store_true", help="leave <extra_id_N> tokens in the text"
    )
    search = parser.add_argument_group("the search")
    for name, option in OPTIONS.items():
        kind, meaning = option.metadata["kind"], option.metadata["help"]
        texts: Dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "TEXT"}
        search.add_argument(
            "--" + name.replace("_", "-"),
            help=f"{meaning} (default = {option.default})" if option.default else meaning,
            **(texts if kind.type is list else {"type": kind.type, "metavar": "N"}),
        )
    search.add_argument(
        "--target-prefix-file", metavar="FILE", help="target prefixes, one for each input line"
    )
    search.add_argument(
        "--generation-config",
        action="store_true",
        help="start from the checkpoint's generation_config.json",
    )


def run(args: argparse.Namespace) -> None:
    given = {name: getattr(args, name) for name in OPTIONS}
    SearchOptions().updated(**given)  # Bad flags and a bad file should not wait for the model.
    prefixes = _prefix_for_each_line(args, given)
    count = None if args.input == "-" else sum(1 for _ in read_lines(args.input, args.encoding))
    if prefixes is not None and count not in (None, len(prefixes)):
        raise InputError(f"{args.input} has {count} lines, but {len(prefixes)} target prefixes.")
    unused_prefixes = iter(prefixes or ())

    with options.line_output(args, [args.input, args.target_prefix_file]) as output:
        predictor = options.load_predictor(args)
        model, seeds = predictor.model, Seeds()
        settings = model.search_options(generation_config=args.generation_config, **given)
        if settings.n_best > 1 and not args.json:
            raise InputError(f"n_best is {settings.n_best}, but a line holds one text. Add --json.")
        if args.part is not None and args.part not in predictor.reader.task.parts:
            names = ", ".join(predictor.reader.task.parts) or "none"
            raise InputError(f"--part is {args.part!r}, but the model's parts are: {names}.")
        for _ in _pairs(args, predictor.reader) if count else ():
            pass  # A line that the task cannot read should cost no work.
        is_typed = args.input == "-" and sys.stdin.isatty()
        size = 1 if is_typed else WINDOW_BATCHES * settings.batch_size
        with tqdm(unit=" lines", total=count, mininterval=1, smoothing=0, disable=None) as progress:
            for window in chunks(
                _pairs(args, predictor.reader), size, lambda pair: len(pair.source)
            ):
                if prefixes is not None:
                    own = list(islice(unused_prefixes, len(window)))
                    settings = settings.updated(target_prefixes=own)
                found = model.answer(predictor.questions(window, settings), progress.update, seeds)
                output.writelines(_line(answer, args.json) + "\n" for answer in found)
                output.flush()
        # Standard input could not be counted beforehand.
        if prefixes and next(unused_prefixes, None) is not None:
            raise InputError(f"The input has fewer lines than its {len(prefixes)} target prefixes.")
    model.notices.report()


def _pairs(args: argparse.Namespace, reader: T5HeadsReader) -> Iterator[Pair]:
    for number, line in enumerate(read_lines(args.input, args.encoding), 1):
        yield reader.to_pair(line, args.input, number, args.part)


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


def _line(answer: Answer, as_json: bool) -> str:
    if as_json:
        n_best = [output._asdict() for output in answer.outputs]
        label = {} if answer.label is None else {"predicted_label": answer.label}
        return json.dumps({**n_best[0], **label, "n_best": n_best}, ensure_ascii=False)
    # A byte-level model can write a line break, which would shift every later line.
    return " ".join(answer.outputs[0].text.splitlines())
