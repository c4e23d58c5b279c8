"""Write a folder that transformers loads as a model and a tokenizer."""

import argparse
from pathlib import Path

from allennlp_t5heads.checkpoints.assembly import assemble
from allennlp_t5heads.checkpoints.export import export_checkpoint, require_expressible
from allennlp_t5heads.checkpoints.source import open_source
from allennlp_t5heads.commands import options
from allennlp_t5heads.files import new_folder, refuse_to_replace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE", help="an archive or a run folder")
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="the folder to write")
    options.add_force(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    refuse_to_replace(args.archive, args.folder)
    with new_folder(args.folder, args.force) as folder:
        source = open_source(args.archive)
        require_expressible(source.geometry)
        export_checkpoint(*assemble(args.archive), folder)
    prefix = (source.config or {}).get("dataset_reader", {}).get("source_prefix") or ""
    files = sorted(file.name for file in args.folder.iterdir())
    text = f"Wrote {args.folder}: {', '.join(files)}."
    if prefix:
        text += f"\ntransformers adds no prefix, so start each source with {prefix!r}."
    report = {"folder": str(args.folder), "files": files, "source_prefix": prefix}
    options.print_report(args, report, text)
