"""Gives a tokenizer more tokens, in a way that keeps the spacing around them."""

import unicodedata
from dataclasses import replace
from typing import Iterable, List, Sequence, Set

from more_itertools import chunked

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.spec import (
    SPACE,
    AddedToken,
    TokenizerSpec,
    edited_spiece,
    model_tokens,
    parse_spiece,
)
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

_TEXTS_PER_BATCH = 1024


def missing_characters(tokenizer: TextTokenizer, texts: Iterable[str]) -> List[str]:
    """The characters of these texts that become the unknown token."""
    missing: Set[str] = set()
    for batch in chunked(texts, _TEXTS_PER_BATCH):
        for text, ids in zip(batch, tokenizer.encode(batch)):
            if tokenizer.unk_id in ids:  # the normaliser may join a letter and its marks
                forms = {text, unicodedata.normalize("NFC", text)}
                missing.update(*map(tokenizer.unrepresentable, forms))
    return sorted(missing)


def extend(tokenizer: TextTokenizer, tokens: Sequence[str]) -> TextTokenizer:
    """A tokenizer with the same ids, and the next ones for those of `tokens` that are new.

    They become pieces of the model where it can reach them. An added token would cut the text in
    two, and the second half would begin with a space that the text may not have had.
    """
    for token in tokens:
        if not token or " " in token or SPACE in token:
            raise InputError(f"{token!r} cannot be a token: it must have characters, but no space.")
    spec, model = tokenizer.spec, tokenizer.spec.model
    new = [token for token in dict.fromkeys(tokens) if not _has(tokenizer, token)]
    appended = spec.tokens[len(model_tokens(model)) :]  # these keep their ids by coming first
    if isinstance(model, bytes):
        proto = parse_spiece(model)
        for name in appended + new:
            piece = proto.pieces.add(piece=name, score=0)
            piece.type = piece.USER_DEFINED if name in new else piece.CONTROL
        return TextTokenizer(replace(spec, model=edited_spiece(proto)))

    def with_pieces(names: List[str]) -> TokenizerSpec:
        if not isinstance(model, dict) or not names:
            return spec
        vocabulary = model["model"]["vocab"]
        if isinstance(vocabulary, list):
            vocabulary = vocabulary + [[name, 0.0] for name in appended + names]
        else:
            vocabulary = {name: index for index, name in enumerate(spec.tokens + names)}
        return replace(spec, model={**model, "model": {**model["model"], "vocab": vocabulary}})

    trial = with_pieces(new)
    rows = TextTokenizer(trial).encode(new)
    reached = [name for name, ids in zip(new, rows) if trial.ids.get(name) in ids]
    added = [AddedToken(name, special=False) for name in new if name not in reached]
    return TextTokenizer(replace(with_pieces(reached), added=spec.added + added))


def _has(tokenizer: TextTokenizer, token: str) -> bool:
    if token in tokenizer.spec.ids:
        return True
    # Bytes already spell a character, or a line break has a token under another name.
    (ids,) = tokenizer.encode([token])
    is_whole = tokenizer.spec.model is None or len(ids) == len(tokenizer.start_ids) + 2
    return len(token) == 1 and is_whole and tokenizer.decode([ids]) == [token]
