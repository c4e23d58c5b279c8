"""Compare this installation with transformers on random weights, and print a report for a bug.

It downloads nothing, and exits with 1 if anything differs by more than rounding.
"""

import argparse
import json
import sys

from allennlp_t5heads.checking.report import Outcome, environment, outcomes
from allennlp_t5heads.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    def show(text: str) -> None:
        if not args.json:
            print(text, flush=True)  # at once, so that a crash leaves what came before

    about, found = environment(args.cuda_device), []
    show("".join(f"{key:<10} {value}\n" for key, value in about.items()))
    show(f"{'precision':<10} {'check':<21} {'result':<8} {'error':<8} limit")
    for outcome in outcomes(args.cuda_device):
        found.append(outcome)
        show(_line(outcome))
    statuses = [outcome.status for outcome in found]
    show("\n" + ", ".join(f"{statuses.count(each)} {each}" for each in ("ok", "failed", "skipped")))
    if args.cuda_device < 0 and about["gpus"] != "none":
        show("That was the CPU. To check a GPU, add --cuda-device 0.")
    if args.json:
        checks = [outcome._asdict() for outcome in found]
        report = {"environment": about, "checks": checks, "passed": "failed" not in statuses}
        print(json.dumps(report, indent=2))
    if "failed" in statuses:
        sys.exit(1)


def _line(outcome: Outcome) -> str:
    precision, check, status, error, limit, detail = outcome
    status = status.upper() if status == "failed" else status
    return f"{precision:<10} {check:<21} {status:<8} {detail or f'{error:<8.1e} {limit:.1e}'}"
