"""Answer each line of a text file with one line.

The input may be of any length, gzipped, or - for standard input. Outputs keep its order.
"""

import argparse
import sys
from contextlib import ExitStack

from allennlp.common.util import lazy_groups_of
from tqdm import tqdm

from allennlp_t5heads.commands import options
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, read_lines
from allennlp_t5heads.decoding.precision import PRECISIONS
from allennlp_t5heads.decoding.settings import BEAM_SIZE, MAX_STEPS
from allennlp_t5heads.files import new_file

# Lines are sorted by length within a window of this many batches.
_WINDOW_BATCHES = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    parser.add_argument("input", metavar="INPUT", help="one text a line; - is standard input")
    parser.add_argument("--output", metavar="FILE", help="where to write; else standard output")
    parser.add_argument("--encoding", default=DEFAULT_ENCODING, help="the input's encoding")
    own = "(default = the archive's, or {})"
    beams, steps = own.format(BEAM_SIZE), own.format(MAX_STEPS)
    parser.add_argument("--beam-size", type=options.positive, help=f"1 is greedy {beams}")
    parser.add_argument("--max-steps", type=options.positive, help=f"the longest output {steps}")
    parser.add_argument("--batch-size", type=options.positive, default=32, help="lines at a time")
    parser.add_argument("--precision", choices=PRECISIONS, help=own.format("float32"))
    parser.add_argument(
        "--keep-sentinels", action="store_true", help="leave <extra_id_N> tokens in the text"
    )
    options.add_force(parser)


def run(args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        output = sys.stdout
        if args.output not in (None, "-"):
            reads = [args.model, args.input]
            target = new_file(args.output, args.force, reads, keep_unfinished=True)
            path = stack.enter_context(target)
            output = stack.enter_context(open(path, "w", encoding="utf-8", newline="\n"))
        size = 1 if args.input == "-" and sys.stdin.isatty() else _WINDOW_BATCHES * args.batch_size
        windows = lazy_groups_of(read_lines(args.input, args.encoding), size)
        # A bad input file should not wait for the model to load.
        window = next(windows, None)
        predictor = options.load_predictor(args)
        progress = stack.enter_context(tqdm(unit=" lines", total=0, mininterval=1, smoothing=0))
        while window is not None:
            progress.total += len(window)
            texts = predictor.generate_quietly(
                window, args.beam_size, args.max_steps, args.batch_size, progress.update
            )
            # A byte-level model can write a line break, which would shift every later line.
            output.writelines(" ".join(text.splitlines()) + "\n" for text in texts)
            output.flush()
            window = next(windows, None)
    predictor.model.notices.report()
