"""Give a trained model fewer layers, a narrower feed-forward, or heads of another size.

Nothing is trained. A model that has lost layers needs training, which `shrink` adds.
"""

import argparse

from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.commands import surgery_options
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.surgery import Examples
from allennlp_t5heads.surgery.thinning import resize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    surgery_options.add_operation(parser)
    surgery_options.add_sizes(parser)


def run(args: argparse.Namespace) -> None:
    sizes, head_sizes = surgery_options.sizes_in(args)
    if not any(sizes + head_sizes):
        raise InputError("Give a new size, such as --head-size, or --decoder-layers.")

    def operation(checkpoint: Checkpoint, examples: Examples) -> Checkpoint:
        return resize(checkpoint, examples, sizes, head_sizes)

    surgery_options.operate(args, operation)
