"""Reads the tokenizer files of a checkpoint as transformers 5 does, whichever wrote them."""

import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple

from allennlp_t5heads.compat.tokenizers import portable
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.spec import (
    SPACE,
    AddedToken,
    Json,
    TokenizerSpec,
    closing_with,
    model_tokens,
)
from allennlp_t5heads.tokenization.spiece import damaged, read_sentencepiece, t5_pipeline

TOKENIZER_FILES = (
    "tokenizer.json",
    "spiece.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)
_STAGES = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")
_T5_CLASSES = ("T5Tokenizer", "T5TokenizerFast", "MT5Tokenizer", "MT5TokenizerFast")
_T5_UNKNOWN_ID = 2


def read_spec(folder: Path) -> TokenizerSpec:
    """The tokenizer that the files in this folder describe."""
    config = _read_json(folder / "config.json")
    settings = {
        **_read_json(folder / "special_tokens_map.json"),
        **_read_json(folder / "tokenizer_config.json"),
    }
    named_class = settings.get("tokenizer_class") or config.get("tokenizer_class")
    spiece = folder / "spiece.model"

    pipeline: Optional[Json] = None
    listed: List[Json] = []
    if named_class == "ByT5Tokenizer":
        tokenizer_class = named_class
        settings = _with_byt5_defaults(settings)
    else:
        if (folder / "tokenizer.json").is_file():
            pipeline, listed = _read_tokenizer_json(folder / "tokenizer.json")
        elif spiece.is_file():
            pipeline, listed = read_sentencepiece(spiece, settings, config)
        else:
            raise InputError(
                f"{folder} holds no tokenizer: it needs tokenizer.json, spiece.model, or a "
                "tokenizer_config.json that names ByT5Tokenizer. Copy those files from the base "
                "checkpoint, or make a tokenizer with `allennlp t5heads train-tokenizer`."
            )
        pipeline, tokenizer_class = _as_transformers_runs_it(pipeline, named_class, config)

    tokens = model_tokens(pipeline)
    if pipeline and all(token == SPACE or re.fullmatch("<.+>", token) for token in tokens):
        raise InputError(
            f"The tokenizer in {folder} has only special tokens, as when transformers saves one "
            "that it found no vocabulary for. Copy the base checkpoint's tokenizer files over it."
        )
    added = _added_tokens(folder, tokens, listed, settings)
    tokens += [token.content for token in added.values() if token.id >= len(tokens)]
    pad, eos, unk = (_named_token(role, tokens, settings, config) for role in ("pad", "eos", "unk"))
    if pad is None or eos is None:
        key = "pad_token" if pad is None else "eos_token"
        raise InputError(
            f'The tokenizer in {folder} has no {key}. Set "{key}" in its tokenizer_config.json '
            "to one of its tokens."
        )
    for name in filter(None, (pad, eos, unk)):
        flags = vars(added[name]) if name in added else _flags(settings, name)
        added[name] = _added_token({**flags, "id": tokens.index(name), "special": True})
    if pipeline is not None and json.dumps(eos) not in json.dumps(pipeline["post_processor"]):
        pipeline["post_processor"] = closing_with(eos, added[eos].id)
    return TokenizerSpec(
        pipeline,
        sorted(added.values(), key=lambda token: token.id),
        tokenizer_class,
        pad,
        eos,
        unk,
        clean_up_spaces=bool(settings.get("clean_up_tokenization_spaces")),
        model_max_length=settings.get("model_max_length"),
        sentencepiece_model=spiece.read_bytes() if spiece.is_file() else None,
    )


def _read_json(path: Path) -> Json:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise damaged(path, f"a JSON object ({error})") from None


def _read_tokenizer_json(path: Path) -> Tuple[Json, List[Json]]:
    description = _read_json(path)
    model = description.get("model")
    if not isinstance(model, dict) or not model.get("vocab"):
        raise damaged(path, "a tokenizer with a vocabulary")
    # Padding and truncation that were on when the file was saved are left behind here.
    pipeline = portable({stage: description.get(stage) for stage in _STAGES})
    return pipeline, description.get("added_tokens") or []


def _as_transformers_runs_it(
    pipeline: Json, named_class: Optional[str], config: Json
) -> Tuple[Json, str]:
    """T5Tokenizer keeps only a file's pieces and character map; other classes keep all of it."""
    model, model_type = pipeline["model"], config.get("model_type")
    is_t5 = named_class in _T5_CLASSES if named_class else model_type in ("t5", "mt5")
    if not is_t5 or model_type == "umt5" or model.get("type") != "Unigram":
        return pipeline, "PreTrainedTokenizerFast"
    if model.get("unk_id") != _T5_UNKNOWN_ID:
        # T5Tokenizer would take id 2 for unknown, which is MADLAD's end token. We keep the file's.
        return t5_pipeline(model, pipeline["normalizer"]), "PreTrainedTokenizerFast"
    return t5_pipeline({**model, "byte_fallback": False}, pipeline["normalizer"]), "T5Tokenizer"


def _with_byt5_defaults(settings: Json) -> Json:
    sentinels = [f"<extra_id_{number}>" for number in range(settings.get("extra_ids", 125))]
    result = {"additional_special_tokens": sentinels, **settings}
    for key, name in (("pad_token", "<pad>"), ("eos_token", "</s>"), ("unk_token", "<unk>")):
        if not isinstance(result.get(key), dict):
            result[key] = {"content": name, "lstrip": True, "rstrip": True}
    return result


def _added_tokens(
    folder: Path, tokens: List[str], listed: List[Json], settings: Json
) -> Dict[str, AddedToken]:
    """Tokens that are matched whole, gathered from the four places where releases record them."""
    entries = [
        *(
            {"id": index, "content": name, "normalized": True}
            for name, index in _read_json(folder / "added_tokens.json").items()
        ),
        *listed,
        *(
            {**entry, "id": int(index)}
            for index, entry in settings.get("added_tokens_decoder", {}).items()
        ),
    ]
    by_name = {entry["content"]: entry for entry in sorted(entries, key=lambda entry: entry["id"])}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        names = settings.get(key) or []
        for name in map(_content, names.values() if isinstance(names, dict) else names):
            by_name[name] = {**by_name.get(name, {"content": name}), "special": True}

    # Recorded ids give only the order: a known token keeps its id, and a new one takes the next.
    ids = {token: index for index, token in enumerate(tokens) if token in by_name}
    new = [name for name in by_name if name not in ids]
    ids.update(zip(new, range(len(tokens), len(tokens) + len(new))))
    return {name: _added_token({**entry, "id": ids[name]}) for name, entry in by_name.items()}


def _added_token(entry: Json) -> AddedToken:
    known = {field.name: entry[field.name] for field in fields(AddedToken) if field.name in entry}
    return AddedToken(**{"special": False, **known})


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _flags(settings: Json, name: str) -> Json:
    described = (settings.get(f"{role}_token") for role in ("pad", "eos", "unk"))
    matching = (t for t in described if isinstance(t, dict) and t.get("content") == name)
    return next(matching, {"content": name})


def _named_token(role: str, tokens: List[str], settings: Json, config: Json) -> Optional[str]:
    """The pad, eos or unk token: as the settings name it, as T5 does, or by the model's id."""
    usual = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"}[role]
    for name in (_content(settings.get(f"{role}_token")), usual):
        if name is not None and name in tokens:
            return name
    index = config.get(f"{role}_token_id")
    return tokens[index] if isinstance(index, int) and 0 <= index < len(tokens) else None
