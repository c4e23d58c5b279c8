"""The bundle: the geometry and tokenizer that make a run folder or an archive self-contained."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Tuple

from allennlp_t5heads.checkpoints.location import read_json_object
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, new_folder
from allennlp_t5heads.geometry import Geometry

if TYPE_CHECKING:
    from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

FORMAT_VERSION = 1
# AllenNLP archives all of `vocabulary/`, and does not take a dotted name for a namespace.
BUNDLE_FOLDER = "vocabulary/.t5heads"
MANIFEST = BUNDLE_FOLDER + "/t5heads.json"


def has_bundle(folder: PathLike) -> bool:
    return (Path(folder) / BUNDLE_FOLDER).is_dir()


def read_bundle(folder: Path, origin: str) -> Tuple[str, Geometry]:
    """The module type and the geometry."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{origin} is incomplete: {MANIFEST} is missing.")
    manifest = read_json_object(folder / MANIFEST)
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{origin} has archive format {version}, and this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade allennlp_t5heads to open it."
        )
    module_type, keys = manifest.get("module_type"), manifest.get("geometry")
    if version != FORMAT_VERSION or not isinstance(module_type, str) or not isinstance(keys, dict):
        raise InputError(
            f"{origin} is damaged: {MANIFEST} needs a format_version, module_type and geometry."
        )
    return module_type, Geometry.from_dict(keys)


def write_bundle(
    folder: Path, module_type: str, geometry: Geometry, tokenizer: "TextTokenizer"
) -> None:
    manifest = {
        "format_version": FORMAT_VERSION,
        "module_type": module_type,
        "geometry": geometry.to_dict(),
    }
    with new_folder(folder / BUNDLE_FOLDER) as bundle:
        tokenizer.save(bundle)
        (bundle / Path(MANIFEST).name).write_text(json.dumps(manifest, indent=2), encoding="utf-8")


def expect_occupied_vocabulary(folder: Path) -> None:
    """Drop AllenNLP's next warning that this `vocabulary/` is not empty: the bundle is in it."""
    logger = logging.getLogger("allennlp.data.vocabulary")

    def drop_once(record: logging.LogRecord) -> bool:
        is_expected = (
            "is not empty" in str(record.msg)
            and isinstance(record.args, tuple)
            and Path(str(record.args[0])) == folder / "vocabulary"
        )
        if is_expected:
            logger.removeFilter(drop_once)
        return not is_expected

    logger.addFilter(drop_once)
