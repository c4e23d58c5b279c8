"""List a model's heads by how much each matters on your data.

A head's importance is the squared gradient of each pair's loss with respect to a gate on the
head's output, summed over the pairs.
"""

import argparse

from allennlp_t5heads.commands import analysis_options, options, surgery_options
from allennlp_t5heads.commands.inputs import inputs_of
from allennlp_t5heads.surgery import rank_heads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    parser.add_argument("data", metavar="DATA", help=surgery_options.DATA_HELP)
    analysis_options.add_plot(parser)
    surgery_options.add_examples(parser)


def run(args: argparse.Namespace) -> None:
    from allennlp_t5heads.analysis.plots import importance_figure  # matplotlib is slow to import

    checkpoint = options.read_model(args)
    reads = inputs_of(args.model, args.data, reader=args.reader)
    with analysis_options.claim_plot(args, reads) as plot:
        examples = surgery_options.read_examples(args, checkpoint)
        importances = rank_heads(checkpoint, examples)
        measures = surgery_options.measures(checkpoint, examples)
        if plot:
            importance_figure(importances, checkpoint.geometry).savefig(plot, dpi=100)
    heads = [{**head._asdict(), "importance": value} for head, value in importances.items()]
    total = sum(importances.values()) or 1.0
    lines = [
        f"{'head':16}{'importance':>12}{'share':>8}",
        *(f"{head!s:16}{value:12.5g}{value / total:8.2%}" for head, value in importances.items()),
        "",
        *(surgery_options.row(key, measures) for key in measures),
        f"Measured on {surgery_options.targets_in_words(examples)} in {len(examples):,} pairs.",
    ]
    report = {"heads": heads, "pairs": len(examples), **measures}
    options.print_report(args, report, "\n".join(lines))
