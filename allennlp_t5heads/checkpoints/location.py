"""Where a checkpoint's files are: a folder, or one commit of a model on the Hugging Face hub."""

import functools
import json
import logging
import os
from pathlib import Path
from typing import Any, Dict, Iterable, Optional

import huggingface_hub
from huggingface_hub import constants

from allennlp_t5heads.errors import InputError

logger = logging.getLogger(__name__)

# Every model or tokenizer has one of these, and the first two are small.
_ANCHOR_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "spiece.model")
_HUB_TIMEOUT_SECONDS = 10
_LFS_POINTER = b"version https://git-lfs"


class Location:
    """A folder of checkpoint files. `name` is what messages call it."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def fetch(self, filename: str) -> Path:
        """The local path of a file, which is known to be more than a Git LFS pointer."""
        path = self.folder / filename
        if not path.is_file():
            raise InputError(f"{self.name} is incomplete: {filename} is missing.")
        refuse_lfs_pointer(path)
        return path


class HubLocation(Location):
    """A commit on the hub, whose files are downloaded into `folder` as they are asked for."""

    def __init__(self, name: str, folder: Path, repository: str, files: Iterable[str]) -> None:
        super().__init__(name, folder)
        self._repository = repository
        self._files = frozenset(files)

    def has(self, filename: str) -> bool:
        return filename in self._files

    def fetch(self, filename: str) -> Path:
        if self.has(filename) and not super().has(filename):
            # The cache names a snapshot after its commit, so a push cannot mix two revisions.
            _download(self._repository, filename, revision=self.folder.name)
        return super().fetch(filename)


@functools.lru_cache(maxsize=None)
def locate_on_hub(name: str) -> Location:
    """Resolve `owner/model` or `owner/model@revision`; without the hub, use what is cached."""
    repository, _, pinned = name.partition("@")
    revision = pinned or None
    if constants.HF_HUB_OFFLINE:
        return _locate_in_cache(name, repository, revision, "HF_HUB_OFFLINE is set")
    try:
        info = huggingface_hub.HfApi().model_info(
            repository, revision=revision, timeout=_HUB_TIMEOUT_SECONDS
        )
    except Exception as error:  # the HTTP library, and so the error types, differ by release
        return _locate_in_cache(name, repository, revision, _describe(error))
    files = [sibling.rfilename for sibling in info.siblings or []]
    anchor = next((filename for filename in _ANCHOR_FILES if filename in files), None)
    if anchor is None:
        raise InputError(f"{name} on the hub holds neither config.json nor a tokenizer.")
    # Asking by branch once makes the cache remember the branch's commit for offline use.
    return HubLocation(name, _download(repository, anchor, revision).parent, repository, files)


def _locate_in_cache(name: str, repository: str, revision: Optional[str], reason: str) -> Location:
    for filename in _ANCHOR_FILES:
        try:
            path = huggingface_hub.hf_hub_download(
                repository, filename, revision=revision, local_files_only=True
            )
        except (OSError, ValueError):
            continue
        logger.info("Using the cached copy of %s (%s).", name, reason)
        return Location(f"The cached copy of {name} ({reason})", Path(path).parent)
    raise InputError(
        f"{name} is not a folder or a file here, is not in the Hugging Face cache, and could not "
        f"be found on the hub ({reason}). Check the spelling and the connection; a private or "
        "gated model also needs a login."
    )


def _download(repository: str, filename: str, revision: Optional[str]) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))
    except Exception as error:
        raise InputError(
            f"Could not download {filename} of {repository} ({_describe(error)}). Check the "
            "connection and the free disk space; a gated model also needs a login."
        ) from error


def _describe(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status:
        return f"HTTP status {status}"
    return getattr(error, "strerror", None) or type(error).__name__


def refuse_lfs_pointer(path: Path) -> None:
    with open(path, "rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(
                f"{path} is a Git LFS pointer, not the file itself. "
                f"Run `git lfs pull` in {os.path.dirname(path) or '.'}."
            )


def read_json_object(path: Path) -> Dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object, not a {type(content).__name__}.")
    return content
