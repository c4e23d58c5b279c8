"""Print each pair's log-probability and token count, a line each.

They cover the whole target, with its end token. No row is skipped, so the lines match the input's.
"""

import argparse
import json
import logging

from tqdm import tqdm

from allennlp_t5heads.commands import options
from allennlp_t5heads.data.pairs import in_chunks
from allennlp_t5heads.data.paths import files_of
from allennlp_t5heads.errors import InputError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    parser.add_argument("data", metavar="DATA", help="sources and targets, in any format")
    options.add_line_output(parser, "with the keys log_prob and tokens")
    parser.add_argument("--batch-size", type=options.positive, default=32, help="pairs at a time")
    options.add_precision_and_limit(parser, ["float32", "bfloat16"])


def run(args: argparse.Namespace) -> None:
    with options.line_output(args, [args.data, *files_of(args.data, {})]) as output:
        predictor = options.load_predictor(args)
        reader = predictor.reader
        has_target = [bool(pair.references) for pair in reader.pairs(args.data)]
        if not any(has_target):
            raise InputError(f"{args.data} has no targets. Give a file of sources and targets.")
        if not all(has_target):
            logger.warning(
                f"{args.data}: {has_target.count(False)} rows have no target, and are scored with "
                "an empty one."
            )
        pairs = tqdm(reader.pairs(args.data), total=len(has_target), unit=" pairs", disable=None)
        for chunk in in_chunks(pairs):
            targets = reader.encode_targets(["".join(pair.references[:1]) for pair in chunk])
            scores = predictor.score_ids(reader.encode_sources(chunk), targets, args.batch_size)
            for log_prob, ids in zip(scores, targets):
                record = {"log_prob": log_prob, "tokens": len(ids)}
                print(
                    json.dumps(record) if args.json else f"{log_prob:.4f}\t{len(ids)}", file=output
                )
