"""Arguments that several verbs share."""

import argparse
import json
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ContextManager, Iterator, Mapping, Optional, Sequence, TextIO

from allennlp_t5heads.checkpoints import Checkpoint, read_checkpoint
from allennlp_t5heads.commands import terminal
from allennlp_t5heads.commands.inputs import inputs_of
from allennlp_t5heads.files import Reads, new_file, user_path
from allennlp_t5heads.layers.precision import PRECISIONS
from allennlp_t5heads.predictor import T5HeadsPredictor
from allennlp_t5heads.task import SPLITS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_count(parser: Any, flag: str, meaning: str, metavar: str = "N", **keys: Any) -> None:
    parser.add_argument(flag, type=positive, metavar=metavar, help=meaning, **keys)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder or an archive")


def add_archive(parser: argparse.ArgumentParser, name: str = "archive") -> None:
    parser.add_argument(name, metavar=name.upper(), type=user_path, help="the .tar.gz to write")


def add_running_model(parser: argparse.ArgumentParser) -> None:
    """MODEL, with what `load_predictor` needs to run it."""
    add_model(parser)
    parser.add_argument("--prefix", help="text to put before each source, replacing an archive's")
    add_device(parser)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cuda-device", type=int, default=-1, help="the GPU's id; -1 is the CPU")


def add_precision_and_limit(
    parser: argparse.ArgumentParser, precisions: Sequence[str] = PRECISIONS
) -> None:
    own = "(default = the archive's, or {})"
    parser.add_argument("--precision", choices=precisions, help=own.format("float32"))
    add_count(parser, "--source-max-tokens", "longer sources are cut " + own.format("no cut"))


def add_line_output(parser: argparse.ArgumentParser, json_holds: str) -> None:
    parser.add_argument("--output", metavar="FILE", help="where to write; else standard output")
    parser.add_argument("--json", action="store_true", help=f"write JSON Lines {json_holds}")
    add_force(parser)


def output_path(args: argparse.Namespace, inputs: Reads) -> ContextManager[Optional[Path]]:
    """Where --output says to write, or None for standard output. A file appears only when whole."""
    if args.output in (None, "-"):
        terminal.end_with_reader()
        return nullcontext()
    return new_file(args.output, args.force, inputs_of(args.model, *inputs), keep_unfinished=True)


@contextmanager
def line_output(args: argparse.Namespace, inputs: Reads) -> Iterator[TextIO]:
    with output_path(args, inputs) as path:
        with path.open("w", encoding="utf-8", newline="\n") if path else nullcontext() as file:
            yield file or sys.stdout


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def print_report(args: argparse.Namespace, report: Mapping[str, Any], text: str) -> None:
    print(json.dumps(report, indent=2, ensure_ascii=False) if args.json else text)


def read_model(args: argparse.Namespace) -> Checkpoint:
    return read_checkpoint(args.model, lazy=True).with_prefix(args.prefix)


def add_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--split",
        choices=SPLITS,
        help="answer sentence by sentence, or not (default = the task's; translation splits)",
    )


def load_predictor(args: argparse.Namespace) -> T5HeadsPredictor:
    task: Any = {"split": args.split} if getattr(args, "split", None) else {}
    return T5HeadsPredictor.load(
        args.model,
        precision=getattr(args, "precision", None),
        cuda_device=args.cuda_device,
        prefix=args.prefix,
        keep_sentinels=getattr(args, "keep_sentinels", False) or None,
        source_max_tokens=getattr(args, "source_max_tokens", None),
        **task,
    )


def size(count: int) -> str:
    """A number of bytes, for people."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
