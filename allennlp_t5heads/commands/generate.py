"""Answer each line of a text file with one line.

The input may be of any length, gzipped, or - for standard input. Outputs keep its order.
An option that is left out comes from the archive, if it sets one.
"""

import argparse
import json
import sys
from itertools import islice
from typing import Any, Dict, List, Optional

from tqdm import tqdm

from allennlp_t5heads.commands import options
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, chunks, read_lines
from allennlp_t5heads.decoding.jobs import Output
from allennlp_t5heads.decoding.options import OPTIONS, SearchOptions
from allennlp_t5heads.decoding.sampling import Seeds
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import WINDOW_BATCHES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    parser.add_argument("input", metavar="INPUT", help="one text a line; - is standard input")
    options.add_line_output(parser, "with scores, and the n-best list")
    parser.add_argument("--encoding", default=DEFAULT_ENCODING, help="the input's encoding")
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
        is_typed = args.input == "-" and sys.stdin.isatty()
        size = 1 if is_typed else WINDOW_BATCHES * settings.batch_size
        with tqdm(unit=" lines", total=count, mininterval=1, smoothing=0, disable=None) as progress:
            for window in chunks(read_lines(args.input, args.encoding), size):
                if prefixes is not None:
                    own = list(islice(unused_prefixes, len(window)))
                    settings = settings.updated(target_prefixes=own)
                found = model.search(predictor.requests(window, settings), progress.update, seeds)
                model.notices.observe(found, settings)
                output.writelines(_line(outputs, args.json) + "\n" for outputs in found)
                output.flush()
        # Standard input could not be counted beforehand.
        if prefixes and next(unused_prefixes, None) is not None:
            raise InputError(f"The input has fewer lines than its {len(prefixes)} target prefixes.")
    model.notices.report()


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


def _line(outputs: List[Output], as_json: bool) -> str:
    if as_json:
        n_best = [output._asdict() for output in outputs]
        return json.dumps({**n_best[0], "n_best": n_best}, ensure_ascii=False)
    # A byte-level model can write a line break, which would shift every later line.
    return " ".join(outputs[0].text.splitlines())
