"""The model.tar.gz file: writing one that AllenNLP opens, and unpacking one safely."""

import gzip
import shutil
import tarfile
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from allennlp.common.meta import META_NAME, Meta
from allennlp.data import Vocabulary

from allennlp_t5heads.checkpoints import bundle
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.location import refuse_lfs_pointer
from allennlp_t5heads.checkpoints.narrow import narrowed
from allennlp_t5heads.checkpoints.stored_config import without_local_paths
from allennlp_t5heads.checkpoints.weight_names import MODULE_PREFIX, with_aliases
from allennlp_t5heads.compat.serialization import save_tensors
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, Reads, leads_out, new_file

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
        _write_files(checkpoint, folder, Path(path).resolve().parent, precision)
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
    weights, stored = with_aliases(checkpoint.weights), {}
    if precision != "float32":
        weights, stored = narrowed(checkpoint.weights, precision), {"precision": precision}
        config["model"].update(stored)
    bundle.write_json(folder / "config.json", checkpoint.task.stated_in(config))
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
    save_tensors({**state, **checkpoint.other_weights}, folder / WEIGHTS_FILE)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


@contextmanager
def unpacked(path: Path, with_weights: bool = True) -> Iterator[Path]:
    """A temporary folder of an archive's files."""
    refuse_lfs_pointer(path)
    with tempfile.TemporaryDirectory(prefix="t5heads-") as folder:
        try:
            _extract(path, Path(folder), with_weights)
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise InputError(
                f"{path} is not a model archive (model.tar.gz), or is cut short or damaged "
                f"({error}). For a transformers checkpoint, give its folder."
            ) from error
        yield Path(folder)


def _extract(path: Path, folder: Path, with_weights: bool) -> None:
    with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            name, target = repr(member.name), folder / member.name.replace("\\", "/")
            if leads_out(member.name):
                raise InputError(f"{path} is unsafe: {name} lies outside the archive's folder.")
            if not (member.isfile() or member.isdir()):
                raise InputError(f"{path} is unsafe: {name} is a link or a device.")
            if target == folder / WEIGHTS_FILE and not with_weights:
                if (folder / bundle.MANIFEST).exists() and (folder / "config.json").exists():
                    return
                continue
            content = archive.extractfile(member)
            if content is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                with open(target, "wb") as file:
                    shutil.copyfileobj(content, file, _CHUNK_BYTES)
        # gzip verifies its checksum only at the very end, which tarfile never reaches.
        while stream.read(_CHUNK_BYTES):
            pass
