"""Print each pair's log-probability and token count, a line each.

They cover the whole target, with its end token. A row without a target gets nan and 0, so the
lines match the input's.
"""

import argparse
import json
from typing import Optional

from tqdm import tqdm

from allennlp_t5heads.commands import options
from allennlp_t5heads.data.pairs import in_chunks
from allennlp_t5heads.decoding.jobs import Output
from allennlp_t5heads.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    parser.add_argument("data", metavar="DATA", help="sources and targets, in any format")
    options.add_line_output(parser, "with the keys log_prob and tokens")
    parser.add_argument("--batch-size", type=options.positive, default=32, help="pairs at a time")
    options.add_precision_and_limit(parser, ["float32", "bfloat16"])


def run(args: argparse.Namespace) -> None:
    with options.line_output(args, [args.data]) as output:
        predictor = options.load_predictor(args)
        reader = predictor.reader
        has_target = [bool(pair.references) for pair in reader.pairs(args.data)]
        if not any(has_target):
            raise InputError(f"{args.data} has no targets. Give a file of sources and targets.")
        pairs = tqdm(reader.pairs(args.data), total=len(has_target), unit=" pairs", disable=None)
        for chunk in in_chunks(pairs):
            whole = [pair for pair in chunk if pair.references]
            scored = iter(predictor.score_pairs(whole, args.batch_size))
            for pair in chunk:
                print(_line(next(scored) if pair.references else None, args.json), file=output)


def _line(target: Optional[Output], as_json: bool) -> str:
    if target is None:
        return json.dumps({"log_prob": None, "tokens": 0}) if as_json else "nan\t0"
    if not as_json:
        return f"{target.score:.4f}\t{len(target.tokens)}"
    cut = {"source_truncated": True} if target.source_truncated else {}
    return json.dumps({"log_prob": target.score, "tokens": len(target.tokens), **cut})
