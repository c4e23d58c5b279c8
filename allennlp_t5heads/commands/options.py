"""Arguments that several verbs share."""

import argparse
import json
from typing import TYPE_CHECKING, Any, Mapping

if TYPE_CHECKING:
    from allennlp_t5heads.predictor import T5HeadsPredictor


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder or an archive")


def add_running_model(parser: argparse.ArgumentParser) -> None:
    """MODEL, with what `load_predictor` needs to run it."""
    add_model(parser)
    parser.add_argument("--prefix", help="text to put before each source, replacing an archive's")
    parser.add_argument("--cuda-device", type=int, default=-1, help="the GPU's id; -1 is the CPU")


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def print_report(args: argparse.Namespace, report: Mapping[str, Any], text: str) -> None:
    print(json.dumps(report, indent=2, ensure_ascii=False) if args.json else text)


def load_predictor(args: argparse.Namespace) -> "T5HeadsPredictor":
    from allennlp_t5heads.predictor import T5HeadsPredictor

    return T5HeadsPredictor.load(
        args.model,
        precision=getattr(args, "precision", None),
        cuda_device=args.cuda_device,
        prefix=args.prefix,
        keep_sentinels=getattr(args, "keep_sentinels", False) or None,
    )


def size(count: int) -> str:
    """A number of bytes, for people."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
