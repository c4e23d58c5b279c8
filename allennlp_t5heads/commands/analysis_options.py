"""What `heads` and `exposure` share: a model measured on a data file, and an optional plot."""

import argparse
import logging
from contextlib import nullcontext
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, Callable, ContextManager, List, Optional, Tuple

from allennlp_t5heads.commands import options
from allennlp_t5heads.commands.inputs import inputs_of
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import Reads, new_file, user_path

logger = logging.getLogger(__name__)

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
BATCH_HELP = "pairs to run together; it does not change the result"


def add_measuring(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    parser.add_argument(
        "data", metavar="DATA", help="sources and targets, in the format of the archive's reader"
    )
    options.add_count(parser, "--max-pairs", "use only the first N pairs")
    options.add_count(parser, "--batch-size", BATCH_HELP, default=32)
    add_plot(parser)
    options.add_json(parser)
    options.add_force(parser)


def add_plot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=user_path, metavar="FILE", help="draw a .png, .svg or .pdf")


def claim_plot(args: argparse.Namespace, reads: Reads) -> ContextManager[Optional[Path]]:
    """Where to draw. Claim it first, so that a name in use is refused before the long part."""
    if args.plot and args.plot.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"--plot {args.plot} must end in one of {', '.join(PLOT_SUFFIXES)}.")
    return new_file(args.plot, args.force, reads) if args.plot else nullcontext()


def measure_and_report(
    args: argparse.Namespace, measure: Callable, table: Callable[[Any], str], figure: Callable
) -> None:
    with claim_plot(args, inputs_of(args.model, args.data)) as plot:
        predictor = options.load_predictor(args)
        sources, targets = _read_ids(predictor.reader, args.data, args.max_pairs)
        result = measure(predictor.model.t5, sources, targets, args.batch_size)
        options.print_report(args, asdict(result), table(result))
        if plot:
            figure(result).savefig(plot, dpi=100)


def _read_ids(
    reader: T5HeadsReader, path: str, limit: Optional[int]
) -> Tuple[List[List[int]], List[List[int]]]:
    rows = list(islice(reader.pairs(path), limit))
    pairs = [row for row in rows if row.source.strip() and "".join(row.references[:1]).strip()]
    if not pairs:
        raise InputError(
            f"{path} has no row with both a source and a target. Give a file of pairs."
        )
    if len(pairs) < len(rows):
        logger.warning(
            "%s: skipped %d rows without a source or target", path, len(rows) - len(pairs)
        )
    return reader.encode_sources(pairs), reader.target_ids(pairs)
