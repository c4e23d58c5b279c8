"""The two ways between text and ids: subwords, and ByT5's bytes."""

import json
import re
from itertools import groupby
from typing import Iterator, List, Sequence

import tokenizers

from allennlp_t5heads.compat.tokenizers import encode_ids, portable
from allennlp_t5heads.tokenization.spec import (
    BYTE_PIECES,
    METASPACE,
    SPACE,
    AddedToken,
    Json,
    TokenizerSpec,
)

_BYTE_OF_PIECE = {piece: byte for byte, piece in enumerate(BYTE_PIECES)}


class SubwordCodec:
    """Subwords by the `tokenizers` library. Byte fallback is done here, as 0.12 lacks it."""

    def __init__(self, pipeline: Json, added: List[AddedToken], tokens: List[str]):
        self._tokens = tokens
        self._backend = _build_backend(pipeline, added)
        model = pipeline["model"]
        self._unk_id = model.get("unk_id")
        byte_ids = map(self._backend.token_to_id, BYTE_PIECES)
        self._byte_ids = [index for index in byte_ids if index is not None]
        self._falls_back = bool(model.get("byte_fallback")) and len(self._byte_ids) == 256

    def encode(self, texts: Sequence[str]) -> List[List[int]]:
        rows = encode_ids(self._backend, texts)
        if not self._falls_back:
            return rows
        return [
            list(self._encode_with_bytes(text)) if self._unk_id in row else row
            for text, row in zip(texts, rows)
        ]

    def decode(self, ids: List[int]) -> str:
        pieces = [self._tokens[index] for index in ids]
        if self._falls_back:
            pieces = list(_join_bytes(pieces))
        decoder = self._backend.decoder
        return " ".join(pieces) if decoder is None else decoder.decode(pieces)

    def label(self, index: int) -> str:
        return self._tokens[index]

    def _encode_with_bytes(self, text: str) -> Iterator[int]:
        encoding = self._backend.encode(text)
        # A unigram model reports the characters that an unknown token stands for.
        for index, characters in zip(encoding.ids, encoding.tokens):
            if index == self._unk_id and characters != self._tokens[index]:
                yield from (self._byte_ids[byte] for byte in characters.encode())
            else:
                yield index


def _build_backend(pipeline: Json, added: List[AddedToken]) -> tokenizers.Tokenizer:
    description = dict(pipeline)
    decoder = pipeline["decoder"] or {}
    if decoder.get("type") == "Sequence" and SPACE in json.dumps(decoder, ensure_ascii=False):
        description["decoder"] = METASPACE  # its other steps undo byte fallback, as `decode` does
    model = pipeline["model"]
    is_unigram = model.get("type") == "Unigram"
    if is_unigram:
        description["model"] = {"unk_id": 0, "vocab": [["placeholder", 0.0]]}
    backend = tokenizers.Tokenizer.from_str(json.dumps(portable(description)))
    if is_unigram:
        # The library's JSON parser is slower, and rounds scores so that ties break another way.
        scored = [(piece, score) for piece, score in model["vocab"]]
        backend.model = tokenizers.models.Unigram(scored, model["unk_id"])
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    # All are added as special, or 0.12 skips those in the model. We choose what decoding hides.
    backend.add_special_tokens(
        [tokenizers.AddedToken(t.content, **{f: getattr(t, f) for f in flags}) for t in added]
    )
    return backend


def _join_bytes(pieces: List[str]) -> Iterator[str]:
    for are_bytes, run in groupby(pieces, _BYTE_OF_PIECE.__contains__):
        if not are_bytes:
            yield from run
            continue
        raw = bytes(_BYTE_OF_PIECE[piece] for piece in run)
        try:
            yield raw.decode()
        except UnicodeDecodeError:
            yield "\N{REPLACEMENT CHARACTER}" * len(raw)


class ByteCodec:
    """ByT5: a token for each UTF-8 byte, after three special ones."""

    _FIRST_BYTE_ID = 3

    def __init__(self, spec: TokenizerSpec, tokens: List[str]):
        self._eos_id = tokens.index(spec.eos_token)
        self._bytes = [
            bytes([_BYTE_OF_PIECE[token]]) if token in _BYTE_OF_PIECE else token.encode()
            for token in tokens
        ]
        self._added = {token.content: token for token in spec.added}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._splitter = re.compile("({})".format("|".join(map(re.escape, longest_first))))

    def encode(self, texts: Sequence[str]) -> List[List[int]]:
        return [self._encode(text) for text in texts]

    def decode(self, ids: List[int]) -> str:
        return b"".join(self._bytes[index] for index in ids).decode(errors="ignore")

    def label(self, index: int) -> str:
        raw = self._bytes[index]
        if len(raw) == 1 and not 32 <= raw[0] < 127:
            return BYTE_PIECES[raw[0]]
        return raw.decode().replace(" ", SPACE)

    def _encode(self, text: str) -> List[int]:
        parts = self._splitter.split(text)  # plain text at even places, added tokens at odd ones
        ids: List[int] = []
        for place, part in enumerate(parts):
            if place % 2:
                ids.append(self._added[part].id)
                continue
            if place > 0 and self._added[parts[place - 1]].rstrip:
                part = part.lstrip()
            if place + 1 < len(parts) and self._added[parts[place + 1]].lstrip:
                part = part.rstrip()
            ids += [byte + self._FIRST_BYTE_ID for byte in part.encode()]
        return ids if ids[-1:] == [self._eos_id] else [*ids, self._eos_id]
