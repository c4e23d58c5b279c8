"""Shrink a checkpoint to the vocabulary that your texts need.

The texts tokenize as before, and single characters are kept so that new words can be spelled.
"""

import argparse

from allennlp_t5heads.checkpoints import read_checkpoint
from allennlp_t5heads.checkpoints.vocabulary import trim
from allennlp_t5heads.commands import options, text_options, vocabulary_options

_MEGABYTES_PER_PARAMETER = 4e-6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    vocabulary_options.add_model_and_output(parser)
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


def run(args: argparse.Namespace) -> None:
    whole = read_checkpoint(args.model)
    if args.prefix is not None:
        whole = whole.with_prefix(args.prefix)
    trimmed, used = trim(whole, text_options.all_texts(args), args.characters == "all")
    before, after = whole.num_parameters, trimmed.num_parameters
    report = {
        "vocab_size_before": whole.geometry.vocab_size,
        "vocab_size_after": trimmed.geometry.vocab_size,
        "tokens_in_texts": used,
        "parameters_before": before,
        "parameters_after": after,
        "source_prefix": trimmed.prefix,
    }
    lines = [
        vocabulary_options.write(trimmed, args),
        f"vocabulary  {whole.geometry.vocab_size:,} -> {trimmed.geometry.vocab_size:,} tokens, "
        f"of which the texts use {used:,}",
        f"parameters  {before:,} -> {after:,} ({1 - after / before:.0%} fewer)",
        f"weights     {before * _MEGABYTES_PER_PARAMETER:,.1f} MB -> "
        f"{after * _MEGABYTES_PER_PARAMETER:,.1f} MB in float32",
    ]
    options.print_report(args, report, "\n".join(lines))
