"""The model.tar.gz file: writing one that AllenNLP opens, and unpacking one safely."""

import io
import shutil
import sys
import tarfile
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Optional

from allennlp.common.meta import META_NAME, Meta
from allennlp.data import Vocabulary

from allennlp_t5heads.checkpoints import bundle
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.location import refuse_lfs_pointer
from allennlp_t5heads.checkpoints.narrow import narrowed
from allennlp_t5heads.checkpoints.stored import Inflated, Window
from allennlp_t5heads.checkpoints.stored_config import without_local_paths
from allennlp_t5heads.checkpoints.torch_files import write_torch_file
from allennlp_t5heads.checkpoints.weight_files import STILL_PACKED
from allennlp_t5heads.checkpoints.weight_names import MODULE_PREFIX, with_aliases
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, Reads, leads_out, new_file, user_path, write_json
from allennlp_t5heads.layers.lazy import entries_of

WEIGHTS_FILE = "weights.th"
_CHUNK_BYTES = 1 << 20


def write_archive(
    checkpoint: Checkpoint,
    path: PathLike,
    force: bool = False,
    reads: Reads = (),
    precision: str = "float32",
) -> None:
    """In another `precision`, the archive stores its matrices so, and predicts in it."""
    reads = [*reads, *checkpoint.inputs]
    with new_file(path, force, reads) as file, tempfile.TemporaryDirectory(dir=file.parent) as name:
        folder = Path(name)
        _write_files(checkpoint, folder, user_path(path).resolve().parent, precision)
        # Weights barely compress, and inflating them would slow every load. They come last, so
        # that a reader of the settings alone can stop before them.
        with tarfile.open(file, "w:gz", compresslevel=0) as archive:
            for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == WEIGHTS_FILE):
                archive.add(entry, entry.name, filter=_without_owner)


def _write_files(checkpoint: Checkpoint, folder: Path, destination: Path, precision: str) -> None:
    Vocabulary().save_to_files(str(folder / "vocabulary"))
    for name, content in checkpoint.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    # Loading refuses a `module` block that contradicts the weights, as after resizing it would.
    config, geometry = without_local_paths(checkpoint.config), checkpoint.geometry.to_dict()
    module = config.get("model", {}).get("module") or {}
    module.update({key: geometry[key] for key in module.keys() & geometry.keys()})
    weights, stored = entries_of(checkpoint.weights), {}
    if precision == "float32":
        weights = with_aliases(weights)
    else:
        weights, stored = narrowed(weights, precision), {"precision": precision}
        config["model"].update(stored)
    write_json(folder / "config.json", checkpoint.task.stated_in(config))
    bundle.write_base_task(folder, checkpoint.task)
    Meta.new().to_file(folder / META_NAME)
    bundle.write_bundle(
        folder,
        checkpoint.module_type,
        checkpoint.geometry,
        checkpoint.tokenizer,
        generation=checkpoint.generation,
        lora=checkpoint.adapter and checkpoint.adapter.settings_in(destination),
        **stored,
    )
    if checkpoint.adapter:
        checkpoint.adapter.save_tensors(folder / bundle.BUNDLE_FOLDER)
    state = {MODULE_PREFIX + name: tensor for name, tensor in weights.items()}
    write_torch_file(folder / WEIGHTS_FILE, {**state, **entries_of(checkpoint.other_weights)})


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


@contextmanager
def unpacked(path: Path, with_weights: bool = True) -> Iterator[Path]:
    """A temporary folder of an archive's files.

    Its weights.th is empty, and `read_weight_file` finds the tensors in the archive itself.
    """
    refuse_lfs_pointer(path)
    with tempfile.TemporaryDirectory(prefix="t5heads-") as folder:
        try:
            weights = _extract(path, Path(folder), with_weights)
        except (tarfile.TarError, zlib.error, EOFError) as error:
            raise InputError(
                f"{path} is not a model archive (model.tar.gz), or is cut short or damaged "
                f"({error}). For a transformers checkpoint, give its folder."
            ) from error
        stand_in = Path(folder, WEIGHTS_FILE).resolve()
        if weights is not None:
            stand_in.touch()
            STILL_PACKED[stand_in] = weights
        try:
            yield Path(folder)
        finally:
            STILL_PACKED.pop(stand_in, None)


def unpack_weights(path: Path) -> None:
    """Fill the weights.th of `unpacked`, for a model that reads that file itself."""
    weights = STILL_PACKED.pop(path.resolve(), None)
    if weights is not None:
        with path.open("wb") as file:
            shutil.copyfileobj(weights, file, _CHUNK_BYTES)


def _extract(path: Path, folder: Path, with_weights: bool) -> Optional[Window]:
    """All but the weights, whose place it returns."""
    whole, weights = Window(Inflated(Window.on(path)).read_at, sys.maxsize), None
    with tarfile.open(fileobj=io.BufferedReader(whole), mode="r:") as archive:
        for member in archive:
            name, target = repr(member.name), folder / member.name.replace("\\", "/")
            if leads_out(member.name):
                raise InputError(f"{path} is unsafe: {name} lies outside the archive's folder.")
            if not (member.isfile() or member.isdir()):
                raise InputError(f"{path} is unsafe: {name} is a link or a device.")
            if target == folder / WEIGHTS_FILE and not with_weights:
                if (folder / bundle.MANIFEST).exists() and (folder / "config.json").exists():
                    return None
                continue
            if target == folder / WEIGHTS_FILE and member.isfile() and not member.issparse():
                weights = whole.part(member.offset_data, member.size)
                continue
            content = archive.extractfile(member)
            if content is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                with open(target, "wb") as file:
                    shutil.copyfileobj(content, file, _CHUNK_BYTES)
    # gzip verifies its checksum only at the very end, which tarfile never reaches.
    whole.read_at(sys.maxsize - 1, 1)
    return weights
