"""Give a checkpoint more tokens, such as <sep> or the characters that your data needs.

The new tokens take the model's spare rows first. Fine-tune the result to teach it their use.
"""

import argparse

from allennlp_t5heads.checkpoints import read_checkpoint
from allennlp_t5heads.checkpoints.vocabulary import add_tokens
from allennlp_t5heads.commands import options, vocabulary_options
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.extending import extend, missing_characters
from allennlp_t5heads.tokenization.tokenizer import ESCAPES

_UNESCAPED = {typed: character for character, typed in ESCAPES.items()}
_MOST_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    vocabulary_options.add_output(parser)
    parser.add_argument(
        "--tokens",
        nargs="+",
        action="extend",
        default=[],
        metavar="TOKEN",
        help=r"tokens to add; '\n' is a line break, '\t' a tab, and ' ' keeps runs of spaces",
    )
    vocabulary_options.add_texts(parser, required=False)


def run(args: argparse.Namespace) -> None:
    if not args.tokens and not args.data:
        raise InputError("Say what to add: --tokens TOKEN..., --data FILE..., or both.")
    old = read_checkpoint(args.model, lazy=True)
    wanted = [_UNESCAPED.get(token, token) for token in args.tokens]
    missing = missing_characters(extend(old.tokenizer, wanted), vocabulary_options.all_texts(args))
    new = add_tokens(old, wanted + missing)

    added = new.tokenizer.spec.tokens[len(old.tokenizer) :]
    keeps_runs = " " in wanted + missing
    known = [token for token in wanted if token not in [*added, " "]]
    before, after = old.geometry.vocab_size, new.geometry.vocab_size
    report = {
        "added": {token: new.tokenizer.spec.ids[token] for token in added},
        "already_present": known,
        "runs_of_spaces": keeps_runs,
        "vocab_size_before": before,
        "vocab_size_after": after,
    }
    shown = " ".join(map(repr, added[:_MOST_SHOWN])) + " ..." * (len(added) > _MOST_SHOWN)
    lines = [
        vocabulary_options.write(new, args),
        f"added       {len(added):,} token(s){': ' if added else ''}{shown}",
        *(["spaces      runs of them are kept"] if keeps_runs else []),
        *([f"had already {' '.join(map(repr, known))}"] if known else []),
        f"rows        {before:,} -> {after:,}, of which {after - len(new.tokenizer):,} are spare",
    ]
    options.print_report(args, report, "\n".join(lines))
