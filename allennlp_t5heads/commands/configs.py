"""Copy the shipped training configs to a folder, to run or to edit."""

import argparse
import shutil
from pathlib import Path

from allennlp_t5heads.commands.options import add_force
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import new_file, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=user_path, help="such as training_configs")
    add_force(parser)


def run(args: argparse.Namespace) -> None:
    shipped = shipped_folder()
    copies = {path: args.folder / path.relative_to(shipped) for path in shipped.rglob("*sonnet")}
    for copy in copies.values():  # before writing any, so that a refusal changes nothing
        if copy.exists() and not args.force:
            raise InputError(f"{copy} already exists. Choose another folder, or pass --force.")
    for original, copy in sorted(copies.items()):
        with new_file(copy, args.force) as temporary:
            shutil.copyfile(original, temporary)
        print(copy)


def shipped_folder() -> Path:
    """A wheel holds the configs inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    inside = package / "training_configs"
    return inside if inside.is_dir() else package.parent / "training_configs"
