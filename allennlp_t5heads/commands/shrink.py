"""Make a model smaller and faster, and train it on the original's answers to your texts.

FOLDER becomes a run folder with a model.tar.gz. The data needs no targets.
"""

import argparse
import logging
import math
import sys
from contextlib import redirect_stdout
from typing import Iterator

from allennlp.common import Params
from allennlp.common.checks import check_for_gpu
from allennlp.common.params import parse_overrides
from allennlp.common.util import SigTermReceived

from allennlp_t5heads.commands import options, surgery_options
from allennlp_t5heads.commands.inputs import files_named, inputs_of
from allennlp_t5heads.compat.devices import require_device
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import user_path
from allennlp_t5heads.shrinking.stages import Order, Outcome, Shrinking
from allennlp_t5heads.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

_REMEDIES = {
    "sources": "More sources would help most: it does far better on those it has seen.",
    "minutes": "More minutes would help most: it has not yet learnt what its sources can teach.",
    "size": "A larger size would help most: it cannot learn even the sources that it has seen.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    parser.add_argument("folder", metavar="FOLDER", type=user_path, help="the run folder to write")
    add = parser.add_argument
    add("--data", required=True, nargs="+", metavar="FILE", help="sources, or pairs")
    add("--minutes", required=True, type=_above_zero, metavar="M", help="for the whole command")
    add("--speedup", type=_above_zero, metavar="X", help="choose sizes this much faster in batches")
    surgery_options.add_sizes(parser)
    add("--trim", action="store_true", help="keep only the tokens of the sources and answers")
    add("--no-refit", action="store_true", help="only cut neurons out, for comparison")
    options.add_count(parser, "--beam-size", "the result's, with which both models are compared")
    surgery_options.add_reader(parser)
    add("--devices", type=int, nargs="+", metavar="ID", help="train in one process on each")
    add("-o", "--overrides", default="", help="keys of the run's config, as JSON")
    add("--recover", action="store_true", help="go on with the run in FOLDER")
    options.add_json(parser)
    options.add_force(parser)


def run(args: argparse.Namespace) -> None:
    sizes, head_sizes = surgery_options.sizes_in(args)
    if bool(args.speedup) == any(sizes + head_sizes):
        raise InputError("Give either --speedup, or sizes such as --decoder-layers.")
    if args.speedup and args.speedup <= 1:
        raise InputError(f"--speedup is {args.speedup:g}, but must be above 1, such as 2.")
    if args.no_refit and not (args.speedup or args.feedforward_size):
        raise InputError("--no-refit is about neurons. Give --feedforward-size, or leave it out.")
    if args.devices and args.cuda_device >= 0:
        raise InputError("--devices and --cuda-device both say where to train. Give one of them.")
    devices = args.devices or [args.cuda_device]
    check_for_gpu(devices)
    require_device(devices[0])  # Trying the others would leave memory taken on each.
    data = args.data if len(args.data) > 1 else args.data[0]
    overrides = parse_overrides(args.overrides, {})
    if args.force:
        reads = inputs_of(args.model, data, reader=args.reader) + files_named(Params(overrides))
        RunFolder(args.folder).check_before_deleting(reads)
    order = Order(
        args.model,
        data,
        args.minutes,
        args.speedup,
        sizes,
        head_sizes,
        args.trim,
        not args.no_refit,
        args.prefix,
        args.beam_size,
        args.reader,
        devices,
        overrides,
    )
    shrinking = Shrinking(order, args.folder)
    try:
        with redirect_stdout(sys.stderr if args.json else sys.stdout):
            shrinking.train(args.recover, args.force, include_package=args.include_package)
    except (KeyboardInterrupt, SigTermReceived):
        if shrinking.can_recover:
            logger.info("To go on, give the same command with --recover, and without --force.")
        raise
    found, archive = shrinking.outcome(), args.folder / "model.tar.gz"
    report = {
        "archive": str(archive),
        **found.sizes._asdict(),
        "vocab_sizes": found.vocab_sizes,
        "parameters": found.parameters,
        "precision": found.precision,
        "texts_a_second": found.speeds,
        "scores": {name: score._asdict() for name, score in found.comparison.scores.items()},
        "examples": found.comparison.examples,
        "agreement": found.comparison.agreement,
        "targets_are_outputs": found.targets_are_outputs,
        "passes": found.passes,
        "remedy": found.remedy,
    }
    options.print_report(args, report, "\n".join([*_lines(args, found), f"Wrote {archive}."]))


def _lines(args: argparse.Namespace, found: Outcome) -> Iterator[str]:
    yield f"\nfirst:  {args.model}\nsecond: {found.sizes}\n"
    if len(set(found.vocab_sizes)) > 1:
        yield "Of {:,} tokens it keeps {:,}, and spells any other word.\n".format(
            *found.vocab_sizes
        )
    rows = {
        "parameters, millions": [count / 1e6 for count in found.parameters],
        "texts a second, in batches": found.speeds["batch"],
        "texts a second, one at a time": found.speeds["one"],
    }
    yield found.comparison.table(rows)
    if found.precision != "float32":
        yield f"Both ran in {found.precision}. The second does so with --precision, or imported so."
    if found.targets_are_outputs:
        yield "For lack of targets, the scores are against the first model's own answers."
    first, second = found.speeds["batch"]
    if second < first * (args.speedup or 0):
        yield f"Here it fell short of --speedup {args.speedup:g}. For more, give sizes yourself."
    if found.remedy:
        yield f"The loss is large. {_REMEDIES[found.remedy]}"


def _above_zero(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)
