"""The source prefix that a run inherits from the archive it goes on from.

AllenNLP writes config.json before any reader exists, and `--recover` refuses a changed one. So an
inherited prefix is kept in a file under `vocabulary/`, all of which goes into the archive.
"""

import json
from pathlib import Path
from typing import Any, Dict

from allennlp_t5heads.files import new_file

_PREFIX_FILE = "vocabulary/.source_prefix.json"


def keep_inherited_prefix(run: Path, prefix: str) -> None:
    with new_file(run / _PREFIX_FILE, force=True) as path:
        path.write_text(json.dumps(prefix), encoding="utf-8")


def inherited_prefix(run: Path) -> str:
    """What a run folder or unpacked archive inherited, if anything."""
    path = run / _PREFIX_FILE
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else ""


def with_inherited_prefix(config: Dict[str, Any], run: Path) -> Dict[str, Any]:
    """A run's config, with its inherited prefix spelled out in the readers that set none."""
    prefix = inherited_prefix(run)
    readers = {
        key: {**config[key], "source_prefix": prefix}
        for key in ("dataset_reader", "validation_dataset_reader")
        if prefix and config.get(key) and config[key].get("source_prefix") is None
    }
    return {**config, **readers}
