"""Store the position energies of aPosNet and rPosNet in place of the weights that make them.

The new archive predicts the same, and cannot be trained further.
"""

import argparse

from allennlp_t5heads.checkpoints import read_checkpoint, write_archive
from allennlp_t5heads.checkpoints.inspection import count_parameters
from allennlp_t5heads.commands import options
from allennlp_t5heads.t5_module import find_module_class


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE", help="a trained archive or a run folder")
    options.add_archive(parser, "output")
    options.add_force(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    trained = read_checkpoint(args.archive)
    module = trained.build(find_module_class(trained.module_type))
    module.precompute()
    precomputed = trained.with_module(module)
    write_archive(precomputed, args.output, args.force)
    before, after = count_parameters(trained.weights), count_parameters(precomputed.weights)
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
