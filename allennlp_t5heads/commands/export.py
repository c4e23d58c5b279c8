"""Write a folder that transformers loads as a model and a tokenizer."""

import argparse

from allennlp_t5heads.checkpoints import read_checkpoint, write_adapter, write_folder
from allennlp_t5heads.commands import options
from allennlp_t5heads.files import user_path
from allennlp_t5heads.t5_module import find_module_class


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE", help="an archive or a run folder")
    parser.add_argument("folder", metavar="FOLDER", type=user_path, help="the folder to write")
    parser.add_argument(
        "--adapter", action="store_true", help="write the LoRA adapter for peft, not merged weights"
    )
    options.add_force(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    checkpoint = read_checkpoint(args.archive, lazy=True)
    if args.adapter:
        write_adapter(checkpoint, args.folder, args.force)
    else:
        module_class = find_module_class(checkpoint.module_type)
        write_folder(checkpoint, args.folder, args.force, module_class=module_class)
    files = sorted(file.name for file in args.folder.iterdir())
    text = (
        f"Wrote {args.folder}: {', '.join(files)}.\n"
        f"Its README.md shows how to get this model's answers from transformers."
    )
    report = {
        "folder": str(args.folder),
        "files": files,
        "source_prefix": checkpoint.task.source_prefix,
    }
    options.print_report(args, report, text)
