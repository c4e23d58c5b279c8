"""Where a checkpoint's files are: a folder, or one commit of a model on the Hugging Face hub."""

import functools
import json
import logging
import os
from pathlib import Path
from typing import Any, Dict, Iterable, List, Optional, Tuple

import huggingface_hub
from allennlp.common.file_utils import CACHE_DIRECTORY
from cached_path import find_latest_cached
from huggingface_hub import constants

from allennlp_t5heads.errors import InputError

logger = logging.getLogger(__name__)

# Every model, adapter or tokenizer has one of these. The small ones come first.
_ANCHOR_FILES = """config.json adapter_config.json tokenizer_config.json tokenizer.json
    spiece.model vocab.json""".split()
_HUB_TIMEOUT_SECONDS = 10
_LFS_POINTER = b"version https://git-lfs"


class Location:
    """A folder of checkpoint files, and the name that it was asked for by."""

    note = ""  # why a file may be missing

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    @property
    def lasting_name(self) -> str:
        """A name that means these files in any working directory, and after a push to the hub."""
        return self.name if "://" in self.name else str(Path(self.name).expanduser().absolute())

    def files(self) -> List[str]:
        return [file.name for file in self.folder.iterdir()]

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def owns(self, path: Path) -> bool:
        """False for a link that leads out of the folder, except into the hub's cache."""
        home = self.folder.resolve()
        places = [home, home.parents[1] / "blobs"] if home.parent.name == "snapshots" else [home]
        return any(place in path.resolve().parents for place in places)

    def refuse_links(self, *patterns: str) -> None:
        for path in (path for pattern in patterns for path in self.folder.glob(pattern)):
            if not self.owns(path) or (path.is_symlink() and path.is_dir()):
                raise InputError(
                    f"{self.name} has a link in place of {path.relative_to(self.folder)}. If you "
                    "trust it, put a copy there."
                )

    def base_at(self, stored: str) -> str:
        """Undoes `portable_name`. Failing that, a path starts in the working directory."""
        given = Path(self.name).expanduser()
        beside = ((given.resolve().parent if given.is_file() else self.folder) / stored).resolve()
        return str(beside) if stored.startswith(".") and beside.exists() else stored

    def fetch(self, filename: str) -> Path:
        """The local path of a file that must be there."""
        path = self.folder / filename
        if not path.is_file():
            raise InputError(f"{self.name} is incomplete: {filename} is missing.{self.note}")
        refuse_lfs_pointer(path)
        return path

    def read_json(self, filename: str) -> Dict[str, Any]:
        try:
            return dict(json.loads(self.fetch(filename).read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{self.name}: {filename} is not a JSON object ({error}).") from error


class HubLocation(Location):
    """A commit on the hub, whose files are downloaded into `folder` as they are asked for."""

    def __init__(self, name: str, folder: Path, files: Iterable[str], outage: str = "") -> None:
        super().__init__(name, folder)
        self._repository = name.partition("@")[0]
        self._files = frozenset(files)
        self.note = outage and f" Only its cached files are at hand, because {outage}."

    @property
    def lasting_name(self) -> str:
        return f"{self._repository}@{self.folder.name}"

    def files(self) -> List[str]:
        return list(self._files)

    def has(self, filename: str) -> bool:
        return filename in self._files

    def fetch(self, filename: str) -> Path:
        if self.has(filename) and not super().has(filename):
            # The cache names a snapshot after its commit, so a push cannot mix two revisions.
            _download(self._repository, filename, revision=self.folder.name)
        return super().fetch(filename)


def locate(name: str) -> Location:
    """The folder of this name if there is one, and otherwise the model on the hub."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return Location(name, path)
    is_path = name.startswith((".", "~")) or path.is_absolute() or name.endswith((".gz", ".tgz"))
    owner, model, *subfolder = (name.partition("@")[0] + "/").split("/", 2)
    if not is_path and any(subfolder) and not os.path.exists(owner):
        raise InputError(
            f"{name!r} does not exist. {_subfolder_remedy(f'{owner}/{model}', subfolder[0])}"
        )
    if is_path or not name or any(subfolder):
        raise InputError(
            f"{name!r} does not exist. A model is a folder, an archive, or a hub name such as "
            "google/mt5-small."
        )
    return locate_on_hub(name)


def _subfolder_remedy(repository: str, subfolder: str) -> str:
    return (
        f"A subfolder of a model on the hub must be downloaded first: run `hf download "
        f"{repository} --include '{subfolder}*' --local-dir model`, and give model/{subfolder}"
    )


def portable_name(name: str, folder: Path, is_shared: bool = False) -> str:
    """How a file in `folder` names a model: never by a path that begins at the root."""
    if not os.path.isabs(name):
        return name
    path, folder = Path(name).resolve(), folder.resolve()
    way = Path(os.path.relpath(path, folder)) if folder.parts[:2] == path.parts[:2] else None
    if way is None or (is_shared and Path.home().name in way.parts):
        return f"./{path.name}"  # The way there would tell the whole path, or the user's name.
    return way.as_posix() if way.parts[:1] == ("..",) else f"./{way.as_posix()}"


def without_fetching(name: str) -> str:
    """For a name that a model's files hold, which must not make us ask any address but the hub."""
    cached = find_latest_cached(name, CACHE_DIRECTORY) if "://" in name else name
    if cached is None:
        raise InputError(
            f"It names {name}, and an address in a model's files is never fetched. If you trust "
            "it, fetch it once by giving it to `allennlp t5heads inspect`."
        )
    return str(cached)


@functools.lru_cache(maxsize=None)  # so that a run's reader and model get the same commit
def locate_on_hub(name: str) -> Location:
    """Resolve `owner/model` or `owner/model@revision`; without the hub, use what is cached."""
    repository, _, pinned = name.partition("@")
    revision = pinned or None
    if constants.HF_HUB_OFFLINE:
        return _locate_in_cache(name, "HF_HUB_OFFLINE is set", "Check the spelling, or unset that.")
    try:
        info = huggingface_hub.HfApi().model_info(
            repository, revision=revision, timeout=_HUB_TIMEOUT_SECONDS
        )
    except Exception as error:  # the HTTP library, and so the error types, differ by release
        return _locate_in_cache(name, *_cause_and_remedy(error))
    files = [sibling.rfilename for sibling in info.siblings or []]
    anchor = next((filename for filename in _ANCHOR_FILES if filename in files), None)
    if anchor is None:
        nested = [file[: -len("config.json")] for file in files if file.endswith("/config.json")]
        remedy = f" {_subfolder_remedy(repository, nested[0])}" if nested else ""
        raise InputError(f"{name} on the hub holds neither config.json nor a tokenizer.{remedy}")
    # Asking by branch once makes the cache remember the branch's commit for offline use.
    return HubLocation(name, _download(repository, anchor, revision).parent, files)


def _locate_in_cache(name: str, cause: str, remedy: str) -> Location:
    repository, _, pinned = name.partition("@")
    for filename in _ANCHOR_FILES:
        try:
            path = huggingface_hub.hf_hub_download(
                repository, filename, revision=pinned or None, local_files_only=True
            )
        except (OSError, ValueError):
            continue
        logger.info("Using the cached copy of %s (%s).", name, cause)
        folder = Path(path).parent
        return HubLocation(name, folder, (file.name for file in folder.iterdir()), cause)
    raise InputError(f"{name} is not a folder or a cached model here, and {cause}. {remedy}")


def _download(repository: str, filename: str, revision: Optional[str]) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))
    except Exception as error:
        cause, remedy = _cause_and_remedy(error)
        message = f"Could not download {filename} of {repository}: {cause}. {remedy}"
        raise InputError(message) from error


def _cause_and_remedy(error: Exception) -> Tuple[str, str]:
    # A failed download wraps the hub's answer in an error of its own.
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    status = max(getattr(response, "status_code", None) or 0 for response in responses)
    if status == 429:
        return "the hub is limiting requests (HTTP 429)", "Wait a few minutes, or log in to it."
    if status >= 500:
        return f"the hub has a fault (HTTP {status})", "Try again later."
    if status:
        return (
            f"the hub has no such model or will not show it (HTTP {status})",
            "Check the spelling. A private or gated model also needs a login.",
        )
    reason = getattr(error, "strerror", None) or type(error).__name__
    return f"asking the hub failed ({reason})", "Check the spelling, the connection and the disk."


def refuse_lfs_pointer(path: Path) -> None:
    with open(path, "rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(
                f"{path} is a Git LFS pointer, not the file itself. "
                f"Run `git lfs pull` in {path.parent}."
            )
