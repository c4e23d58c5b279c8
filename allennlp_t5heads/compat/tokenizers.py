"""What differs between releases of the tokenizer libraries, from `tokenizers` 0.12 on."""

import json
import logging
import re
from importlib import import_module
from itertools import count
from types import ModuleType
from typing import Any, Dict, List, Sequence

from google import protobuf
from tokenizers import Tokenizer, decoders

logger = logging.getLogger(__name__)

Json = Dict[str, Any]

_IS_OLD = not hasattr(decoders, "ByteFallback")
_NEW_SETTINGS = re.compile('"prepend_scheme": "first"|"split": false|"ignore_merges": true')

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others from U+0100 on.
_stand_ins = count(256)
BYTE_LETTERS = [
    chr(b if chr(b).isprintable() and b != 32 else next(_stand_ins)) for b in range(256)
]


def portable(stage: Any) -> Any:
    """Part of a tokenizer.json, spelled so that old and new releases both read it."""
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Metaspace":
        prepends = stage.get("add_prefix_space", True)
        scheme = stage.get("prepend_scheme", "always") if prepends else "never"
        return {**stage, "add_prefix_space": scheme != "never", "prepend_scheme": scheme}
    if "merges" in stage:  # old releases know only the form "left right", not pairs
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in stage["merges"]]
        has_spaces = any(merge.count(" ") > 1 for merge in merges)
        return {**stage, "type": "BPE", "merges": stage["merges"] if has_spaces else merges}
    if isinstance(stage.get("vocab"), list):
        return {**stage, "type": "Unigram"}
    if "pretokenizers" in stage:
        return {**stage, "pretokenizers": list(map(portable, stage["pretokenizers"]))}
    if "decoders" in stage:  # old releases have no sequence, and then take this for a BPEDecoder
        return {**stage, "decoders": list(map(portable, stage["decoders"])), "suffix": "▁"}
    return stage


def runnable(description: Json) -> Json:
    """A tokenizer.json that gives these ids in the installed release.

    An old release has no byte fallback. It gets the same result from pieces spelled in bytes.
    """
    if not _IS_OLD:
        return description
    model = description["model"]
    falls_back = model.get("byte_fallback")
    if _NEW_SETTINGS.search(json.dumps(description)) or (falls_back and "merges" in model):
        logger.warning(
            "This tokenizer.json has settings that the installed `tokenizers` ignores, so some "
            "texts get other ids there. The current stack honours them."
        )
    # An old release skips an added token that the model has too, unless it is special.
    added = {token["content"]: {**token, "special": True} for token in description["added_tokens"]}
    description = {**description, "added_tokens": list(added.values())}
    if not falls_back or "merges" in model:
        return description

    def spelled(piece: str) -> str:
        return "".join(BYTE_LETTERS[byte] for byte in piece.replace("▁", " ").encode())

    vocabulary = [[p if p in added else spelled(p), score] for p, score in model["vocab"]]
    ids = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    last_resort = min(score for _, score in model["vocab"]) - 10
    for byte, letter in enumerate(BYTE_LETTERS):
        name = f"<0x{byte:02X}>"
        vocabulary[ids[name]] = [name if letter in ids else letter, last_resort]
    # Spaces stay spaces, so that the byte decoder alone gives the text back.
    stages = {name: description[name] for name in ("normalizer", "pre_tokenizer")}
    stages = json.loads(json.dumps(stages, ensure_ascii=False).replace("▁", " "))
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    as_space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    normalizers = filter(None, [stages["normalizer"], as_space])
    splitters = filter(None, [stages["pre_tokenizer"], {**as_bytes, "use_regex": False}])
    return {
        **description,
        "normalizer": {"type": "Sequence", "normalizers": list(normalizers)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": list(splitters)},
        "model": {**model, "vocab": vocabulary, "byte_fallback": False},
        "decoder": as_bytes,
    }


def plain_decoder(decoder: Any) -> Any:
    """A decoder that the installed release runs, for pieces whose bytes are already joined."""
    if _IS_OLD and decoder and "▁" in str(decoder.get("decoders")):
        return {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    return decoder


def sentencepiece_schema() -> ModuleType:
    """The classes of spiece.model. protobuf 3 loads one copy, and transformers needs its own."""
    package = "transformers.utils" if protobuf.__version__.startswith("3.") else "sentencepiece"
    return import_module(f"{package}.sentencepiece_model_pb2")


def encode_ids(backend: Tokenizer, texts: Sequence[str]) -> List[List[int]]:
    """The ids of each text, without tracking offsets where the library can skip them."""
    encode = getattr(backend, "encode_batch_fast", backend.encode_batch)
    return [encoding.ids for encoding in encode(list(texts))]
