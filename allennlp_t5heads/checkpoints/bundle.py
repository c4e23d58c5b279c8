"""The bundle: the geometry and tokenizer that make a run folder or an archive self-contained."""

import json
from pathlib import Path
from typing import Any, Dict

from allennlp_t5heads.checkpoints.location import Location
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, new_folder
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

# Format 2 only adds keys, and the defaults of those describe a model of format 1.
FORMAT_VERSION = 2
# AllenNLP archives all of `vocabulary/`, and does not take a dotted name for a namespace.
BUNDLE_FOLDER = "vocabulary/.t5heads"
MANIFEST = BUNDLE_FOLDER + "/t5heads.json"
# AllenNLP writes a run's config.json before any reader exists, and `--recover` refuses a changed
# one. So a prefix that the run inherits from its base model is kept in this file.
INHERITED_PREFIX = "vocabulary/.source_prefix.json"


def has_bundle(folder: PathLike) -> bool:
    return (Path(folder) / BUNDLE_FOLDER).is_dir()


def read_manifest(location: Location) -> Dict[str, Any]:
    manifest = location.read_json(MANIFEST)
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{location.name} has archive format {version}, and this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade allennlp_t5heads to open it."
        )
    types = {"format_version": int, "module_type": str, "geometry": dict}
    if not all(isinstance(manifest.get(key), wanted) for key, wanted in types.items()):
        raise InputError(f"{location.name} is damaged: {MANIFEST} needs {', '.join(types)}.")
    return manifest


def write_bundle(
    folder: Path, module_type: str, geometry: Geometry, tokenizer: TextTokenizer, **more: Any
) -> None:
    manifest = {
        "format_version": FORMAT_VERSION,
        "module_type": module_type,
        "geometry": geometry.to_dict(),
        **more,
    }
    with new_folder(folder / BUNDLE_FOLDER) as bundle:
        tokenizer.save(bundle)
        (bundle / Path(MANIFEST).name).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
