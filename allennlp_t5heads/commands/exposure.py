"""Compare teacher-forced with free-running accuracy, by target position.

Each gold token is scored twice: after the gold tokens before it, and after the model's own greedy
output. The gap measures exposure bias. Use it to compare models on the same data.
"""

import argparse

from allennlp_t5heads.analysis.exposure import Comparison, Exposure, exposure_bias
from allennlp_t5heads.commands.analysis_options import add_measuring, measure_and_report

_HEADER = """\
                          accuracy (%)       negative log-likelihood
position    tokens   forced    free     gap   forced    free     gap"""


add_arguments = add_measuring


def run(args: argparse.Namespace) -> None:
    from allennlp_t5heads.analysis.plots import exposure_figure

    measure_and_report(args, exposure_bias, _table, exposure_figure)


def _table(exposure: Exposure) -> str:
    rows = [_row(str(position), row) for position, row in enumerate(exposure.by_position)]
    return "\n".join([_HEADER, *rows, "", _row("all", exposure.overall)])


def _row(position: str, row: Comparison) -> str:
    return (
        f"{position:>8}{row.tokens:10,} {100 * row.teacher_forced_accuracy:8.1f}"
        f"{100 * row.free_running_accuracy:8.1f}{100 * row.accuracy_gap:8.1f} "
        f"{row.teacher_forced_nll:8.3f}{row.free_running_nll:8.3f}{row.nll_gap:8.3f}"
    )
