"""Learn a subword tokenizer, for training a model from scratch.

The folder serves as a config's model_name, with load_weights set to false.
"""

import argparse

from allennlp_t5heads.commands import options, vocabulary_options
from allennlp_t5heads.files import new_folder
from allennlp_t5heads.tokenization.training import train_tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="where to write the tokenizer")
    vocabulary_options.add_texts(parser)
    size = "the number of tokens, special ones included"
    options.add_count(parser, "--size", size, required=True)
    sentinels = "how many of them are <extra_id_N> tokens, which span_corruption needs; T5 has 100"
    options.add_count(parser, "--sentinels", sentinels, default=0)
    options.add_force(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    with new_folder(args.folder, args.force, reads=args.data) as folder:
        tokenizer = train_tokenizer(vocabulary_options.all_texts(args), args.size, args.sentinels)
        tokenizer.save(folder)
    text = f"Wrote a tokenizer of {len(tokenizer):,} tokens to {args.folder}."
    if len(tokenizer) < args.size:
        text += f" The data has too few distinct words for {args.size:,}."
    options.print_report(args, {"folder": args.folder, "vocab_size": len(tokenizer)}, text)
