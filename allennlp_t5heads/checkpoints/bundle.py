"""The bundle: the geometry, tokenizer and task that make a run or an archive self-contained."""

import json
from pathlib import Path
from typing import Any, Dict

from allennlp_t5heads.checkpoints.location import Location
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, new_folder, write_json
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.task import FORMAT_2_DEFAULTS, Task
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

# Each format only adds keys and files, and their defaults describe a model of the one before.
FORMAT_VERSION = 3
# AllenNLP archives all of `vocabulary/`, and does not take a dotted name for a namespace.
BUNDLE_FOLDER = "vocabulary/.t5heads"
MANIFEST_NAME = "t5heads.json"  # also in an export
MANIFEST = f"{BUNDLE_FOLDER}/{MANIFEST_NAME}"
# AllenNLP writes a run's config.json before any reader exists, and `--recover` refuses a changed
# one. So the task over which its readers lay their keys has a file of its own.
BASE_TASK = "vocabulary/.task.json"
BASE_PREFIX = "vocabulary/.source_prefix.json"  # in its place before format 3
REPLACED = ".replaced"  # in a run folder: an older run that `--force` has yet to delete


def has_bundle(folder: PathLike) -> bool:
    return (Path(folder) / BUNDLE_FOLDER).is_dir()


def read_manifest(location: Location, filename: str, **types: type) -> Dict[str, Any]:
    """`types` are the keys that it must have."""
    manifest, types = location.read_json(filename), {"format_version": int, **types}
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{location.name} has archive format {version}, and this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade allennlp_t5heads to open it."
        )
    if not all(isinstance(manifest.get(key), wanted) for key, wanted in types.items()):
        raise InputError(f"{location.name} is damaged: {filename} needs {', '.join(types)}.")
    return manifest


def read_base_task(location: Location) -> Task:
    if location.has(BASE_TASK):
        return Task().updated(location.read_json(BASE_TASK))
    prefix = location.fetch(BASE_PREFIX).read_bytes() if location.has(BASE_PREFIX) else '""'
    return FORMAT_2_DEFAULTS.updated({"source_prefix": json.loads(prefix)})


def write_base_task(folder: Path, task: Task) -> None:
    write_json(folder / BASE_TASK, task.to_json())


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
        write_json(bundle / MANIFEST_NAME, manifest)
