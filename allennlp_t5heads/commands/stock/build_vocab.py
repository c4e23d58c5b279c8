"""`allennlp build-vocab`, whose archive is put in place as any other output is."""

import argparse
import json
import tarfile
from pathlib import Path

from allennlp.training.util import make_vocab_from_params

from allennlp_t5heads.commands.inputs import files_named
from allennlp_t5heads.commands.stock.config import checked_config
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import new_file, user_path


def run(args: argparse.Namespace) -> None:
    if not args.output_path.endswith(".tar.gz"):
        raise InputError(f"The output {args.output_path} must end in .tar.gz.")
    params, output = checked_config(args), user_path(args.output_path)
    with new_file(output, args.force, [args.param_path, *files_named(params)]) as path:
        make_vocab_from_params(params, path.parent)
        with tarfile.open(path, "w:gz") as archive:
            for file in sorted(Path(path.parent, "vocabulary").glob("*.txt")):
                archive.add(file, file.name)
    block = json.dumps({"type": "from_files", "directory": str(output.absolute())})
    print(f'Wrote {args.output_path}. To train with it, set the config\'s "vocabulary" to\n{block}')
