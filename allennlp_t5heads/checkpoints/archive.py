"""Writing a module as an archive that the stock `allennlp` commands open."""

import copy
import json
import tarfile
import tempfile
from pathlib import Path
from typing import Any, Dict, Optional, Sequence

import torch
from allennlp.common.meta import META_NAME, Meta
from allennlp.data import Vocabulary

from allennlp_t5heads.checkpoints.bundle import write_bundle
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.source import Source
from allennlp_t5heads.checkpoints.unpacking import WEIGHTS_FILE
from allennlp_t5heads.files import PathLike, new_file


def config_for(source: Source, prefix: Optional[str] = None) -> Dict[str, Any]:
    """The source's own AllenNLP config, or one that serves `allennlp predict` and `evaluate`."""
    config = copy.deepcopy(source.config) or {
        "dataset_reader": {"type": "t5heads", "model_name": source.name, "source_prefix": ""},
        # `-o` can reach only into blocks that are present.
        "model": {"type": "t5heads", "model_name": source.name, "module": {}, "beam_search": {}},
        "data_loader": {"batch_size": 32},
    }
    for reader in ("dataset_reader", "validation_dataset_reader"):
        if prefix is not None and config.get(reader):
            config[reader]["source_prefix"] = prefix
    return config


def write_archive(checkpoint: Checkpoint, path: PathLike, force: bool = False) -> None:
    config, module = checkpoint.config, checkpoint.build()
    with new_file(path, force) as file, tempfile.TemporaryDirectory(dir=file.parent) as staging:
        folder = Path(staging)
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        Meta.new().to_file(folder / META_NAME)
        Vocabulary().save_to_files(str(folder / "vocabulary"))
        write_bundle(folder, checkpoint.module_type, module.geometry, checkpoint.tokenizer)
        torch.save(module.state_dict(prefix="t5."), folder / WEIGHTS_FILE)
        pack(file, folder, ["config.json", META_NAME, "vocabulary"], folder / WEIGHTS_FILE)


def pack(file: Path, folder: Path, patterns: Sequence[str], weights: Path) -> None:
    """Write what the patterns match in `folder`, then the weights: `inspect` stops before them."""
    # Weights barely compress, and inflating them would slow every load.
    with tarfile.open(file, "w:gz", compresslevel=0) as archive:
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            archive.add(path, str(path.relative_to(folder)), filter=_without_owner)
        archive.add(weights, WEIGHTS_FILE, filter=_without_owner)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member
