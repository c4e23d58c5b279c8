"""Shrink a checkpoint to the vocabulary that your texts need.

The texts tokenize as before, and single characters are kept so that new words can be spelled.
"""

import argparse
from dataclasses import asdict

from allennlp_t5heads.checkpoints.trim import TrimReport, trim_checkpoint
from allennlp_t5heads.commands import options, text_options

_BYTES_PER_PARAMETER = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("folder", metavar="FOLDER", help="where to write the smaller checkpoint")
    text_options.add_texts(parser)
    parser.add_argument(
        "--prefix", help="the source_prefix that you will use (default: an archive's own)"
    )
    parser.add_argument(
        "--characters",
        choices=["all", "scripts"],
        default="all",
        help="keep all single characters (default), or only symbols and the data's own scripts",
    )
    options.add_force(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    report = trim_checkpoint(
        args.model,
        args.folder,
        text_options.all_texts(args),
        prefix=args.prefix,
        all_scripts=args.characters == "all",
        force=args.force,
    )
    options.print_report(args, asdict(report), _describe(report, args.folder))


def _describe(report: TrimReport, folder: str) -> str:
    before, after = report.parameters_before, report.parameters_after
    megabytes = [count * _BYTES_PER_PARAMETER / 1e6 for count in (before, after)]
    lines = [
        f"Wrote {folder}.",
        f"vocabulary  {report.vocab_size_before:,} -> {report.vocab_size_after:,} tokens, "
        f"of which the texts use {report.tokens_in_texts:,}",
        f"parameters  {before:,} -> {after:,} ({1 - after / before:.0%} fewer)",
        f"weights     {megabytes[0]:,.1f} MB -> {megabytes[1]:,.1f} MB in float32",
    ]
    if report.source_prefix:
        lines.append(
            f"The folder stores no prefix: pass {report.source_prefix!r} as source_prefix or "
            "--prefix when you use it."
        )
    return "\n".join(lines)
