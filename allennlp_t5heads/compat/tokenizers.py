"""What differs between releases of the tokenizer libraries, from `tokenizers` 0.12 on."""

from importlib import import_module
from types import ModuleType
from typing import Any, Dict, List, Sequence

from tokenizers import Tokenizer


def portable(description: Dict[str, Any]) -> Dict[str, Any]:
    """The contents of a `tokenizer.json`, spelled so that old and new releases read them alike."""
    result = dict(description)
    for stage in ("pre_tokenizer", "decoder"):
        result[stage] = _with_both_prefix_keys(description.get(stage))
    model = result["model"] = dict(description["model"])
    if "merges" in model:
        # Old releases know only the form "left right", not pairs.
        model.setdefault("type", "BPE")
        model["merges"] = [m if isinstance(m, str) else " ".join(m) for m in model["merges"]]
    elif isinstance(model["vocab"], list):
        model["type"] = "Unigram"
    return result


def _with_both_prefix_keys(stage: Any) -> Any:
    if isinstance(stage, list):
        return [_with_both_prefix_keys(part) for part in stage]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") != "Metaspace":
        return {key: _with_both_prefix_keys(value) for key, value in stage.items()}
    scheme = (
        stage.get("prepend_scheme", "always") if stage.get("add_prefix_space", True) else "never"
    )
    return {
        "type": "Metaspace",
        "replacement": stage["replacement"],
        "add_prefix_space": scheme != "never",
        "prepend_scheme": scheme,
        "split": stage.get("split", True),
    }


def sentencepiece_schema() -> ModuleType:
    """The protobuf classes of spiece.model. A process may load one copy, so use transformers'."""
    converters = import_module("transformers.convert_slow_tokenizer")
    if hasattr(converters, "import_protobuf"):
        return converters.import_protobuf()
    return import_module("transformers.utils.sentencepiece_model_pb2")


def encode_ids(backend: Tokenizer, texts: Sequence[str]) -> List[List[int]]:
    """The ids of each text, without tracking offsets where the library can skip them."""
    encode = getattr(backend, "encode_batch_fast", backend.encode_batch)
    return [encoding.ids for encoding in encode(list(texts))]
