"""Store the position energies of aPosNet and rPosNet in place of the weights that make them.

The new archive predicts the same, and cannot be trained further.
"""

import argparse
from pathlib import Path

from allennlp_t5heads.checkpoints.archive import write_archive
from allennlp_t5heads.checkpoints.inspection import count_parameters
from allennlp_t5heads.checkpoints.source import open_source
from allennlp_t5heads.commands import options
from allennlp_t5heads.files import new_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE", help="a trained archive or a run folder")
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="the .tar.gz file to write")
    options.add_force(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    with new_file(args.output, args.force) as file:
        checkpoint = open_source(args.archive).read()
        module = checkpoint.build()
        before = count_parameters(module)
        module.precompute()
        write_archive(checkpoint.with_module(module), file)
    after = count_parameters(module)
    saved = before["total"] - after["total"]
    report = {
        "archive": str(args.output),
        "parameters_before": before["total"],
        "parameters_after": after["total"],
        "parameters_saved": saved,
        "attention_parameters_before": before["attention"],
        "attention_parameters_after": after["attention"],
    }
    if saved >= 0:
        outcome = f"a saving of {saved:,} ({saved / before['total']:.1%})"
    else:
        outcome = (
            f"a growth of {-saved:,}: the tables are larger than the weights that they replace"
        )
    text = (
        f"Wrote {args.output}.\n"
        f"Attention parameters: {before['attention']:,} -> {after['attention']:,}\n"
        f"All parameters: {before['total']:,} -> {after['total']:,}, {outcome}."
    )
    options.print_report(args, report, text)
