"""Gives a tokenizer more tokens, in a way that keeps the spacing around them."""

import re
from dataclasses import replace
from typing import Iterable, List, Optional, Sequence, Set

from more_itertools import chunked

from allennlp_t5heads.compat.tokenizers import Json
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.spec import (
    SPACE,
    AddedToken,
    TokenizerSpec,
    edited_spiece,
    model_tokens,
    parse_spiece,
    shielded,
    steps_of,
)
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

_TEXTS_PER_BATCH = 1024
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "Removed", "invert": False}


def missing_characters(tokenizer: TextTokenizer, texts: Iterable[str]) -> List[str]:
    """What `extend` needs for these texts to come back from their ids."""
    missing: Set[str] = set()
    for batch in chunked(texts, _TEXTS_PER_BATCH):
        missing.update(*(change.cure for change in tokenizer.changes(batch) if change))
    return sorted(missing)


def extend(tokenizer: TextTokenizer, tokens: Sequence[str]) -> TextTokenizer:
    """A tokenizer with the same ids, and the next ones for those of `tokens` that are new.

    The normaliser leaves them alone. A lone space is no token: it asks to keep runs of spaces.
    """
    for token in tokens:
        if token != " " and (not token or " " in token or SPACE in token):
            raise InputError(f"{token!r} cannot be a token: it must have characters, but no space.")
    spec = tokenizer.spec
    wanted = [token for token in dict.fromkeys(tokens) if not _has(tokenizer, token)]
    names = [token for token in wanted if token != " "]
    if isinstance(spec.model, bytes):
        return TextTokenizer(_with_symbols(spec, names, " " in wanted))

    # A token becomes a piece of the model where that can reach it. An added token cuts the text
    # in two, and the second half then begins with a space that the text may not have had.
    trial = _with_pieces(tokenizer, names)
    rows = TextTokenizer(trial).encode(names)
    reached = [name for name, ids in zip(names, rows) if trial.ids.get(name) in ids]
    added = [AddedToken(name, special=False) for name in names if name not in reached]
    extended = _with_pieces(tokenizer, reached + [" "] * (" " in wanted))
    return TextTokenizer(replace(extended, added=spec.added + added))


def _has(tokenizer: TextTokenizer, token: str) -> bool:
    if token == " ":
        return not tokenizer.changes(["a  a"])[0]
    if len(token) > 1:
        return token in tokenizer.spec.ids
    # Bytes already spell a character, or a line break has a token under another name.
    (ids,), (change,) = tokenizer.encode([token]), tokenizer.changes([f".{token}."])
    is_whole = tokenizer.spec.model is None or len(ids) == len(tokenizer.start_ids) + 2
    is_kept = change is None or token not in change.cure
    return is_kept and (is_whole or token in tokenizer.spec.ids) and tokenizer.unk_id not in ids


def _with_symbols(spec: TokenizerSpec, names: List[str], keeps_runs: bool) -> TokenizerSpec:
    """SentencePiece matches its user-defined symbols before it normalises."""
    proto = parse_spiece(spec.model)
    for name in spec.tokens[len(proto.pieces) :]:  # these keep their ids by coming first
        piece = proto.pieces.add(piece=name, score=0)
        piece.type = piece.CONTROL
    for name in names:
        piece = proto.pieces[spec.ids[name]] if name in spec.ids else proto.pieces.add(piece=name)
        piece.type, piece.score = piece.USER_DEFINED, 0
    if keeps_runs:  # Sentinels go on dropping the spaces around them, and so keep their ids.
        proto.normalizer_spec.remove_extra_whitespaces = False
        spec = replace(spec, added=[replace(t, lstrip=True, rstrip=True) for t in spec.added])
    return replace(spec, model=edited_spiece(proto))


def _with_pieces(tokenizer: TextTokenizer, names: List[str]) -> TokenizerSpec:
    spec, stages = tokenizer.spec, tokenizer.spec.model
    if not isinstance(stages, dict) or not names:
        return spec
    new = [name for name in names if name not in spec.ids and name != " "]
    vocabulary = stages["model"]["vocab"]
    if isinstance(vocabulary, list):
        appended = spec.tokens[len(model_tokens(stages)) :]  # these keep their ids by coming first
        vocabulary = vocabulary + [[name, 0.0] for name in appended + new]
    else:
        vocabulary = {name: index for index, name in enumerate(spec.tokens + new)}
    model = {**stages["model"], "vocab": vocabulary}
    normalizers, splitters = steps_of(stages["normalizer"]), steps_of(stages["pre_tokenizer"])
    for name, change in zip(names, tokenizer.changes([f".{name}." for name in names])):
        if name == " ":
            normalizers = shielded(normalizers, r"(?<!\A) (?= )", SPACE, len(normalizers))
        elif change and tokenizer.unrepresentable(name) != name:
            normalizers = shielded(normalizers, re.escape(name), name, len(normalizers))
    if any(map(str.isspace, "".join(new))):
        splitters = [_AT_SPACES if s["type"] == "WhitespaceSplit" else s for s in splitters]
    changed = {
        "model": model,
        "normalizer": _sequence("normalizers", normalizers),
        "pre_tokenizer": _sequence("pretokenizers", splitters),
    }
    return replace(spec, model={**stages, **changed})


def _sequence(key: str, steps: List[Json]) -> Optional[Json]:
    return {"type": "Sequence", key: steps} if steps else None
