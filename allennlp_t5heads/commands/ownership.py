"""Tells our models from other people's, for which AllenNLP's commands stay as they are."""

import json
import tarfile
import zlib
from pathlib import Path
from typing import Any, Mapping

from allennlp.common.checks import ConfigurationError
from allennlp.common.file_utils import cached_path
from allennlp.models import Model

from allennlp_t5heads.model import T5HeadsModel


def is_our_config(config: Mapping[str, Any]) -> bool:
    keys = config.get("model")
    keys = keys if isinstance(keys, dict) else {"type": keys}
    if keys.get("type") == "from_archive":
        return is_our_model(str(keys.get("archive_file")))
    try:
        return issubclass(Model.resolve_class_name(str(keys.get("type")))[0], T5HeadsModel)
    except ConfigurationError:
        return False


def is_our_model(name: str) -> bool:
    """True unless `name` is an AllenNLP archive or run folder of another kind of model."""
    try:
        config = _stored_config(Path(cached_path(name) if "://" in name else name).expanduser())
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error):
        return True  # A hub name, or something broken, which our opener explains.
    return "model" not in config or is_our_config(config)


def _stored_config(path: Path) -> Mapping[str, Any]:
    if path.is_dir():
        return json.loads((path / "config.json").read_bytes())
    with tarfile.open(path, "r:gz") as archive:
        for member in archive:
            if Path(member.name) == Path("config.json") and member.isfile():
                return json.load(archive.extractfile(member))  # type: ignore[arg-type]
    return {}
