"""Shrink a checkpoint to the vocabulary that your texts need.

The texts tokenize as before, and single characters are kept so that new words can be spelled.
"""

import argparse

from allennlp_t5heads.commands import options, vocabulary_options
from allennlp_t5heads.surgery.trimming import MAX_UNSEEN, Trial, trim_and_try

_MEGABYTES_PER_PARAMETER = 4e-6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    vocabulary_options.add_output(parser)
    vocabulary_options.add_texts(parser)
    meaning = "rows of the data to measure the change on"
    options.add_count(parser, "--max-pairs", meaning, default=MAX_UNSEEN)
    parser.add_argument(
        "--characters",
        choices=["all", "scripts"],
        default="all",
        help="keep all single characters (default), or only symbols and the data's own scripts",
    )


def run(args: argparse.Namespace) -> None:
    whole, texts = options.read_model(args), vocabulary_options.all_texts(args)
    settings = args.encoding, args.characters == "all", args.max_pairs, args.cuda_device
    trimmed, used, trial = trim_and_try(whole, texts, args.data, *settings)
    before, after = whole.num_parameters, trimmed.num_parameters
    report = {
        "vocab_size_before": whole.geometry.vocab_size,
        "vocab_size_after": trimmed.geometry.vocab_size,
        "tokens_in_texts": used,
        "parameters_before": before,
        "parameters_after": after,
        "source_prefix": trimmed.prefix,
        **trial._asdict(),
    }
    lines = [
        vocabulary_options.write(trimmed, args),
        f"vocabulary  {whole.geometry.vocab_size:,} -> {trimmed.geometry.vocab_size:,} tokens, "
        f"of which the texts use {used:,}",
        f"parameters  {before:,} -> {after:,} ({1 - after / before:.0%} fewer)",
        f"weights     {before * _MEGABYTES_PER_PARAMETER:,.1f} MB -> "
        f"{after * _MEGABYTES_PER_PARAMETER:,.1f} MB in float32",
        _describe(trial),
    ]
    options.print_report(args, report, "\n".join(lines))


def _describe(trial: Trial) -> str:
    lines = [
        f"On {trial.held_out_pairs:,} row(s) of the data, with a trim that did not see them:",
        f"answers     {trial.answers_changed:,} of {trial.held_out_pairs:,} changed",
        f"perplexity  {trial.perplexity_before:,.2f} -> {trial.perplexity_after:,.2f}",
        f"tokens      {trial.tokens_before:,} -> {trial.tokens_after:,}",
    ]
    if trial.example:
        lines += [f"{name:12}{text!r}" for name, text in trial.example.items()]
        lines.append("To change fewer, add text from the domain to --data, or fine-tune now.")
    return "\n".join(lines)
