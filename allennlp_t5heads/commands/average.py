"""Average a run's checkpoints into one archive."""

import argparse

from allennlp_t5heads.checkpoints import write_archive
from allennlp_t5heads.commands import options
from allennlp_t5heads.training.averaging import average_checkpoints, choose_checkpoints


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the folder that `allennlp train -s` wrote")
    parser.add_argument("archive", metavar="ARCHIVE", help="the archive to write")
    mode = parser.add_mutually_exclusive_group(required=True)
    options.add_count(mode, "--last", "the newest K checkpoints", "K")
    best = "the checkpoint of lowest validation perplexity, and up to K - 1 after it"
    options.add_count(mode, "--from-best", best, "K")
    options.add_force(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    files = choose_checkpoints(args.folder, args.last or args.from_best, bool(args.from_best))
    mean = average_checkpoints(args.folder, files)
    write_archive(mean, args.archive, args.force, reads=[args.folder])
    names = [file.name for file in files]
    report = {"archive": args.archive, "checkpoints": names}
    options.print_report(args, report, f"Wrote {args.archive}, the mean of {', '.join(names)}.")
