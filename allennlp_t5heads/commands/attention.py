"""Show where each attention head looks, as an interactive page or a picture.

An .html file works offline and holds every site, layer and head; it opens on the ones chosen.
A .png file is a grid of the chosen ones. Source and target may each have up to 256 tokens.
"""

import argparse
from pathlib import Path

from allennlp_t5heads.analysis.attention_page import attention_page
from allennlp_t5heads.commands import options
from allennlp_t5heads.commands.inputs import inputs_of
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import new_file, user_path
from allennlp_t5heads.geometry import SITES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    parser.add_argument("--source", required=True, metavar="TEXT", help="the model's input")
    parser.add_argument("--target", metavar="TEXT", help="its output (default: generate one)")
    parser.add_argument(
        "--output", required=True, type=user_path, metavar="FILE", help="the .html or .png to write"
    )
    parser.add_argument("--site", choices=SITES, default="cross", help="which attention to show")
    parser.add_argument(
        "--layers", type=int, nargs="+", metavar="N", help="counted from 0 (default: the last)"
    )
    parser.add_argument(
        "--heads", type=int, nargs="+", metavar="N", help="counted from 0 (default: all)"
    )
    options.add_force(parser)


def run(args: argparse.Namespace) -> None:
    suffix = args.output.suffix.lower()
    if suffix not in (".html", ".png"):
        raise InputError(f"--output {args.output} must end in .html or .png.")
    if not args.source.strip():
        raise InputError("--source is empty. Give the text that the model should read.")
    with new_file(args.output, args.force, inputs_of(args.model)) as path:
        maps = options.load_predictor(args).attention(args.source, args.target)
        if suffix == ".html":
            page = attention_page(maps, args.site, args.layers, args.heads, Path(args.model).name)
            path.write_text(page, encoding="utf-8")
        else:
            from allennlp_t5heads.analysis.attention_picture import save_attention_picture

            save_attention_picture(maps, path, args.site, args.layers, args.heads)
    print(f"Wrote {args.output} for the target: {maps.target}")
