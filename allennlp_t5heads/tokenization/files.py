"""Reads the tokenizer files of a checkpoint, and writes files that transformers also reads."""

import hashlib
import json
import re
from dataclasses import fields
from itertools import takewhile
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple, Union

from google.protobuf.message import DecodeError
from tokenizers import ByteLevelBPETokenizer

from allennlp_t5heads.compat.tokenizers import Json, portable
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.conversion import as_tokenizer_json, with_byte_fallback
from allennlp_t5heads.tokenization.spec import (
    BYTE_PIECES,
    SENTINEL,
    SPACE,
    AddedToken,
    TokenizerSpec,
    is_format_1,
    model_tokens,
    parse_spiece,
    steps_of,
    template,
)

TOKENIZER_FILES = (
    "tokenizer.json",
    "spiece.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)
_STAGES = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")
_USUAL_NAMES = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
# Under this key we record the SHA-256 of a tokenizer.json that we made from the spiece.model.
_CONVERSION_KEY = "converted_from_spiece"


def write_spec(spec: TokenizerSpec, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    named = {f"{role}_token": getattr(spec, f"{role}_token") for role in _USUAL_NAMES}
    others = [t for t in spec.added if t.special and t.content not in named.values()]
    appended = [token.content for token in others]
    if isinstance(spec.model, bytes):
        appended = spec.tokens[len(model_tokens(spec.model)) :]
    settings = {
        # Under any T5 class, transformers 5 would rebuild the tokenizer from its pieces alone.
        "tokenizer_class": "PreTrainedTokenizerFast" if spec.model else "ByT5Tokenizer",
        **named,
        "extra_ids": sum(name.startswith("<extra_id_") for name in appended),
        # transformers 4.20 resets the flags of a token that is only named here.
        "additional_special_tokens": [
            {"__type": "AddedToken", **vars(t)} if t.lstrip else t.content for t in others
        ],
        "clean_up_tokenization_spaces": False,  # it would turn "bash ./run.sh" into "bash./run.sh"
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": spec.model_max_length,
    }
    description: Json = {"added_tokens": spec.added_entries()}
    if isinstance(spec.model, bytes):
        (folder / "spiece.model").write_bytes(spec.model)
        description = as_tokenizer_json(spec, spec.model)
    elif spec.model:
        description.update(spec.model)
    if spec.model:
        content = json.dumps({"version": "1.0", **description}, ensure_ascii=False).encode()
        (folder / "tokenizer.json").write_bytes(content)
    if isinstance(spec.model, bytes):
        settings[_CONVERSION_KEY] = hashlib.sha256(content).hexdigest()
    settings["added_tokens_decoder"] = {t.pop("id"): t for t in description["added_tokens"]}
    settings = {key: value for key, value in settings.items() if value is not None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def read_spec(folder: Path) -> TokenizerSpec:
    config = _read_json(folder / "config.json")
    settings = {
        "tokenizer_class": config.get("tokenizer_class"),
        **_read_json(folder / "special_tokens_map.json"),
        **_read_json(folder / "tokenizer_config.json"),
    }
    model, listed = _read_model(folder, settings, config)
    tokens = model_tokens(model)
    if model and all(token == SPACE or re.fullmatch("<.+>", token) for token in tokens):
        raise InputError(
            f"The tokenizer in {folder} has only special tokens, as when transformers saves one "
            "that it found no vocabulary for. Copy the base checkpoint's tokenizer files over it."
        )
    added = _added_tokens(folder, listed, settings)
    if isinstance(model, bytes):  # the library matches its user-defined symbols itself
        own = {p.piece for p in parse_spiece(model).pieces if p.type == p.USER_DEFINED}
        added = {name: entry for name, entry in added.items() if name not in own}

    named = [_named_token(role, [*tokens, *added], settings, config) for role in _USUAL_NAMES]
    pad, eos, unk = named
    if pad is None or eos is None:
        key = "pad_token" if pad is None else "eos_token"
        raise InputError(
            f'The tokenizer in {folder} has no {key}. Set "{key}" in its tokenizer_config.json '
            "to one of its tokens."
        )
    for name in filter(None, named):
        added[name] = {**added.get(name, {"content": name}), "special": True}
    flags = [field.name for field in fields(AddedToken)]
    spec = TokenizerSpec(
        model,
        [AddedToken(**{key: entry.get(key, False) for key in flags}) for entry in added.values()],
        pad,
        eos,
        unk,
        model_max_length=settings.get("model_max_length"),
    )
    if isinstance(model, dict) and json.dumps(eos) not in json.dumps(model["post_processor"]):
        # A model learns to stop only if its targets end with this token.
        model["post_processor"] = template(_start_tokens(model), eos, spec.ids)
    return spec


def _read_model(
    folder: Path, settings: Json, config: Json
) -> Tuple[Union[bytes, Json, None], List[Json]]:
    """What splits a text, and the added tokens that it brings."""
    path, spiece = folder / "tokenizer.json", folder / "spiece.model"
    if settings["tokenizer_class"] == "ByT5Tokenizer":
        strips = {"lstrip": True, "rstrip": True}
        named = (settings.get(f"{role}_token", name) for role, name in _USUAL_NAMES.items())
        listed = [t if isinstance(t, dict) else {"content": t, **strips} for t in named]
        count = 0 if "additional_special_tokens" in settings else settings.get("extra_ids", 125)
        return None, listed + [
            {"content": f"<extra_id_{n}>", "special": True} for n in range(count)
        ]
    if path.is_file():
        is_ours = settings.get(_CONVERSION_KEY) == hashlib.sha256(path.read_bytes()).hexdigest()
        if is_ours and spiece.is_file():  # the settings list every added token
            return spiece.read_bytes(), []
        stages, listed = _read_tokenizer_json(path)
        if spiece.is_file() and not is_format_1(stages):
            model, controls = _read_spiece(spiece, {"extra_ids": 0}, config)
            if _only_imitates(model, stages, listed):
                return model, controls + listed
        return stages, listed
    if spiece.is_file():
        return _read_spiece(spiece, settings, config)
    if (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        return _read_vocab_and_merges(folder, settings)
    raise InputError(
        f"{folder} holds no tokenizer: it needs spiece.model, tokenizer.json, vocab.json with "
        "merges.txt, or a tokenizer_config.json that names ByT5Tokenizer. Copy those files from "
        "the base checkpoint, or make a tokenizer with `allennlp t5heads train-tokenizer`."
    )


def _read_spiece(path: Path, settings: Json, config: Json) -> Tuple[bytes, List[Json]]:
    model = path.read_bytes()
    try:
        pieces = parse_spiece(model).pieces
    except DecodeError:
        pieces = []
    if not pieces:
        raise _damaged(path, "a SentencePiece model")
    # T5 appends 100 sentinels unless told otherwise, but mT5's are pieces and have no room.
    has_room = config.get("vocab_size", float("inf")) >= len(pieces) + 100
    has_own = any(SENTINEL.fullmatch(piece.piece) for piece in pieces)
    count = settings.get("extra_ids", 100 if has_room and not has_own else 0)
    names = [piece.piece for piece in pieces if piece.type == piece.CONTROL]
    names += [f"<extra_id_{number}>" for number in reversed(range(count))]
    return model, [{"content": name, "special": True} for name in names]


def _read_tokenizer_json(path: Path) -> Tuple[Json, List[Json]]:
    description = _read_json(path)
    if not isinstance(description.get("model"), dict) or not description["model"].get("vocab"):
        raise _damaged(path, "a tokenizer with a vocabulary")
    stages = {name: description.get(name) for name in _STAGES}
    if not is_format_1(description):
        stages["truncation"] = None  # what was switched on when the file was saved stays behind
        if BYTE_PIECES.keys() <= set(model_tokens(stages)):
            stages = with_byte_fallback(stages)
    stages = {name: portable(stage) for name, stage in stages.items()}
    return stages, description.get("added_tokens") or []


def _read_vocab_and_merges(folder: Path, settings: Json) -> Tuple[Json, List[Json]]:
    """RoBERTa's byte-level tokenizer, which CodeT5 uses."""
    paths = (str(folder / name) for name in ("vocab.json", "merges.txt"))
    backend = ByteLevelBPETokenizer(*paths, add_prefix_space=bool(settings.get("add_prefix_space")))
    description = json.loads(backend.to_str())
    ids = description["model"]["vocab"]
    stages = {name: portable(description[name]) for name in (*_STAGES, "truncation")}
    stages["post_processor"] = template(["<s>"], "</s>", ids)
    listed: List[Json] = [{"content": "<s>"}, {"content": "<mask>", "lstrip": True}]
    return stages, [{**entry, "special": True} for entry in listed if entry["content"] in ids]


def _only_imitates(spiece: bytes, stages: Json, listed: List[Json]) -> bool:
    """Whether a tokenizer.json is what transformers makes of this spiece.model, unedited."""
    pieces, tokens = model_tokens(spiece), model_tokens(stages)
    steps = steps_of(stages["normalizer"]) + steps_of(stages["pre_tokenizer"])
    has_rules = bool(parse_spiece(spiece).normalizer_spec.precompiled_charsmap)
    return (
        tokens[: len(pieces)] == pieces
        and all(map(SENTINEL.fullmatch, {*tokens, *(t["content"] for t in listed)} - set(pieces)))
        and has_rules == any(step.get("precompiled_charsmap") for step in steps)
        and not _start_tokens(stages)
        and all(
            step["type"] in ("Precompiled", "Strip", "WhitespaceSplit")
            or step.get("pattern") == {"Regex": " {2,}"}
            or step.get("prepend_scheme") == "always"
            for step in steps
        )
    )


def _start_tokens(stages: Json) -> List[str]:
    parts = [part for step in steps_of(stages["post_processor"]) for part in step.get("single", [])]
    before = takewhile(lambda part: "SpecialToken" in part, parts)
    return [part["SpecialToken"]["id"] for part in before]


def _added_tokens(folder: Path, listed: List[Json], settings: Json) -> Dict[str, Json]:
    """The added tokens in the order of their ids, from every place where a release lists them."""
    ids = _read_json(folder / "added_tokens.json")
    if not all(type(index) is int for index in ids.values()):  # A link may lead to any other file.
        raise _damaged(folder / "added_tokens.json", "a table of tokens and their ids")
    numbered = [{"id": index, "content": name, "normalized": True} for name, index in ids.items()]
    recorded = [{**t, "id": int(i)} for i, t in settings.get("added_tokens_decoder", {}).items()]
    entries = sorted(numbered + listed + recorded, key=lambda entry: entry.get("id", -1))
    added = {entry["content"]: entry for entry in entries}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        tokens = settings.get(key) or []
        for entry in map(_entry, tokens.values() if isinstance(tokens, dict) else tokens):
            added[entry["content"]] = {**added.get(entry["content"], entry), "special": True}
    return added


def _entry(token: Any) -> Json:
    return token if isinstance(token, dict) else {"content": token}


def _named_token(role: str, tokens: List[str], settings: Json, config: Json) -> Optional[str]:
    """The pad, eos or unk token: as the settings name it, as T5 does, or by the model's id."""
    for name in (_entry(settings.get(f"{role}_token"))["content"], _USUAL_NAMES[role]):
        if name in tokens:
            return name
    index = config.get(f"{role}_token_id")
    return tokens[index] if isinstance(index, int) and 0 <= index < len(tokens) else None


def _read_json(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise _damaged(path, f"a JSON object ({error})") from None


def _damaged(path: Path, expected: str) -> InputError:
    return InputError(
        f"{path} is not {expected}. It may be cut short or a Git LFS pointer: fetch it again."
    )
