"""What the verbs of surgery share: their examples, and the report of what changed."""

import argparse
import json
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

from allennlp_t5heads.checkpoints import Checkpoint, write_archive
from allennlp_t5heads.commands import options
from allennlp_t5heads.commands.analysis_options import BATCH_HELP
from allennlp_t5heads.commands.inputs import inputs_of
from allennlp_t5heads.files import new_file
from allennlp_t5heads.surgery.examples import BATCH_SIZE, MAX_PAIRS, Examples
from allennlp_t5heads.surgery.heads import all_heads, sizes_of

DATA_HELP = "pairs, or sources alone, in which case the model's own outputs are the targets"

_RUINED = 1.5  # times the old perplexity
_LABELS = {
    "encoder_layers": "encoder layers",
    "decoder_layers": "decoder layers",
    "feedforward_size": "feed-forward size",
    "num_heads": "heads",
    "head_size": "head size",
    "value_size": "value size",
    "attention_parameters": "attention parameters",
    "parameters": "all parameters",
    "cache_bytes": "cache, bytes a token",
    "perplexity": "perplexity",
}


def add_examples(parser: argparse.ArgumentParser) -> None:
    options.add_count(parser, "--max-pairs", "pairs to draw from the data", default=MAX_PAIRS)
    options.add_count(parser, "--batch-size", BATCH_HELP, default=BATCH_SIZE)
    add_reader(parser)
    options.add_json(parser)
    options.add_force(parser)


def add_reader(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reader",
        type=_json_object,
        default={},
        metavar="JSON",
        help='dataset reader keys for this data, such as \'{"target_field": "summary"}\'',
    )


def add_sizes(parser: argparse.ArgumentParser) -> None:
    options.add_count(parser, "--encoder-layers", "how many to keep")
    options.add_count(parser, "--decoder-layers", "how many to keep")
    options.add_count(parser, "--feedforward-size", "how many neurons each feed-forward keeps")
    options.add_count(parser, "--head-size", "each head's new size")
    options.add_count(parser, "--value-size", "the values' size, if it differs")


def sizes_in(args: argparse.Namespace) -> Tuple[List[Optional[int]], List[Optional[int]]]:
    """Those of the layers, and those of the heads."""
    layers = [args.encoder_layers, args.decoder_layers, args.feedforward_size]
    return layers, [args.head_size, args.value_size]


def add_operation(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    options.add_archive(parser)
    parser.add_argument("--data", required=True, metavar="FILE", help=DATA_HELP)
    add_examples(parser)


def read_examples(args: argparse.Namespace, checkpoint: Checkpoint) -> Examples:
    settings = args.max_pairs, args.batch_size, args.cuda_device
    return Examples(checkpoint, args.data, *settings, reader=args.reader)


def operate(
    args: argparse.Namespace, operation: Callable[[Checkpoint, Examples], Checkpoint]
) -> None:
    old, reads = options.read_model(args), inputs_of(args.model, args.data, reader=args.reader)
    # Claimed first, so that a name in use is refused before the long part.
    with new_file(args.archive, args.force, reads) as file:
        calibration, held_out = read_examples(args, old).split()
        new = operation(old, calibration)
        after, geometry = measures(new, held_out), new.geometry
        write_archive(new, file)
        del new  # before the old model is read again
        before = measures(old, held_out)
    lost_layers = any(after[key] < before[key] for key in ("encoder_layers", "decoder_layers"))
    # The layers that remain have new numbers, so the old ones would name the wrong heads.
    remaining = set(all_heads(old.geometry if lost_layers else geometry))
    removed = [head for head in all_heads(old.geometry) if head not in remaining]
    report = {
        "archive": str(args.archive),
        "calibration_pairs": len(calibration),
        "held_out_pairs": len(held_out),
        "targets_are_outputs": held_out.targets_are_outputs,
        **{f"{key}_before": value for key, value in before.items()},
        **{f"{key}_after": value for key, value in after.items()},
        "removed": [head._asdict() for head in removed],
    }
    lines = [f"{'':22}{'before':>14}{'after':>14}"]
    for key in before:
        change = f"{after[key] / before[key] - 1:+9.1%}" if after[key] != before[key] else ""
        lines.append(row(key, before, after) + change)
    lines.append(
        f"Calibrated on {len(calibration):,} pairs. The perplexity is that of "
        f"{targets_in_words(held_out)} in {len(held_out):,} others."
    )
    if after["perplexity"] > _RUINED * before["perplexity"]:
        lines.append("At this perplexity it needs training before use. `shrink` does both steps.")
    options.print_report(args, report, "\n".join([*lines, f"Wrote {args.archive}."]))


def measures(checkpoint: Checkpoint, examples: Examples) -> Dict[str, float]:
    return {**sizes_of(checkpoint), "perplexity": examples.perplexity(checkpoint)}


def row(key: str, *columns: Mapping[str, float]) -> str:
    form = ">14,.2f" if key == "perplexity" else ">14,"
    return f"{_LABELS[key]:22}" + "".join(format(column[key], form) for column in columns)


def targets_in_words(examples: Examples) -> str:
    return "the given model's own outputs" if examples.targets_are_outputs else "the targets"


def _json_object(text: str) -> Dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object") from None
