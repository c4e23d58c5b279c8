"""The three ways between text and ids: `sentencepiece`, `tokenizers`, and ByT5's bytes.

A codec encodes texts, decodes tokens, and spells a token as the bytes that it adds to a text.
"""

import json
import re
from dataclasses import replace
from itertools import groupby
from typing import Callable, Iterable, List, Sequence, Union

import sentencepiece
import tokenizers

from allennlp_t5heads.compat.tokenizers import (
    BYTE_LETTERS,
    Json,
    encode_ids,
    plain_decoder,
    runnable,
)
from allennlp_t5heads.tokenization.spec import (
    BYTE_PIECES,
    BYTE_SENTINELS,
    SPACE,
    AddedToken,
    TokenizerSpec,
    is_format_1,
    steps_of,
)

Encoder = Callable[[Sequence[str]], List[List[int]]]

_BYTE_OF_LETTER = {letter: bytes([byte]) for byte, letter in enumerate(BYTE_LETTERS)}
_VERBATIM = "\uffff\ufdd0"  # two non-characters, which begin no piece and no real text


class SentencePieceCodec:
    def __init__(self, spec: TokenizerSpec):
        assert isinstance(spec.model, bytes)
        self._backend = sentencepiece.SentencePieceProcessor(model_proto=spec.model)
        self.encode = _encoder(spec, self._backend.encode)
        # The library hides control pieces, but copies out any piece that it does not know.
        self._verbatim = {token.content: _VERBATIM + token.content for token in spec.added}

    def decode(self, tokens: List[str]) -> str:
        pieces = [self._verbatim.get(token, token) for token in tokens]
        return self._backend.decode_pieces(pieces).replace(_VERBATIM, "")

    def spell(self, token: str) -> bytes:
        return BYTE_PIECES.get(token) or token.replace(SPACE, " ").encode()


class TokenizersCodec:
    def __init__(self, spec: TokenizerSpec, stages: Json):
        description = runnable({**stages, "added_tokens": spec.added_entries()})
        description["decoder"] = plain_decoder(stages["decoder"])
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        model = description["model"]
        if is_format_1(stages) and model["type"] == "Unigram":
            # These were trained on exact scores, which the library's JSON parser rounds.
            exact = [(piece, score) for piece, score in model["vocab"]]
            falls_back = [True] if model.get("byte_fallback") else []
            self._backend.model = tokenizers.models.Unigram(exact, model["unk_id"], *falls_back)
        self._is_byte_level = any(
            step["type"] == "ByteLevel" for step in steps_of(stages["decoder"])
        )
        self._added = {token.content for token in spec.added}

    def encode(self, texts: Sequence[str]) -> List[List[int]]:
        return encode_ids(self._backend, texts)

    def decode(self, tokens: List[str]) -> str:
        if self._is_byte_level:
            return _text_of(map(self.spell, tokens))
        pieces: List[str] = []
        for are_bytes, group in groupby(tokens, BYTE_PIECES.__contains__):
            run = list(group)
            pieces += [_text_of(map(self.spell, run))] if are_bytes else run
        decoder = self._backend.decoder
        return " ".join(pieces) if decoder is None else decoder.decode(pieces)

    def spell(self, token: str) -> bytes:
        if not self._is_byte_level:
            return BYTE_PIECES.get(token) or self.decode(["a", token])[1:].encode()
        if token in self._added:
            return token.encode()
        return b"".join(_BYTE_OF_LETTER.get(letter) or letter.encode() for letter in token)


class ByteCodec:
    def __init__(self, spec: TokenizerSpec):
        first = spec.ids["<0x00>"]
        spec = replace(spec, added=[*spec.added, *map(AddedToken, BYTE_SENTINELS)])
        self.encode = _encoder(spec, lambda text: [first + byte for byte in text.encode()])

    def decode(self, tokens: List[str]) -> str:
        return b"".join(map(self.spell, tokens)).decode(errors="ignore")

    def spell(self, token: str) -> bytes:
        return token.encode() if token in BYTE_SENTINELS else BYTE_PIECES.get(token, token.encode())


def codec_for(spec: TokenizerSpec) -> Union[SentencePieceCodec, TokenizersCodec, ByteCodec]:
    if isinstance(spec.model, dict):
        return TokenizersCodec(spec, spec.model)
    return SentencePieceCodec(spec) if spec.model else ByteCodec(spec)


def _text_of(parts: Iterable[bytes]) -> str:
    return b"".join(parts).decode(errors="replace")


def _encoder(spec: TokenizerSpec, encode_plain: Callable[[str], List[int]]) -> Encoder:
    """An encoder that finds the added tokens, and gives what lies between to `encode_plain`."""
    added = {token.content: token for token in spec.added}
    patterns = [
        (r"(?<!\w){}(?!\w)" if added[name].single_word else "{}").format(re.escape(name))
        for name in sorted(added, key=len, reverse=True)
    ]
    splitter = re.compile(f"({'|'.join(patterns)})")

    def encode(text: str) -> List[int]:
        parts = splitter.split(text)  # plain text at even places, added tokens at odd ones
        for place in range(1, len(parts), 2):
            if added[parts[place]].lstrip:
                parts[place - 1] = parts[place - 1].rstrip()
            if added[parts[place]].rstrip:
                parts[place + 1] = parts[place + 1].lstrip()
        ids = encode_plain(parts[0])
        for name, plain in zip(parts[1::2], parts[2::2]):
            ids += [spec.ids[name], *encode_plain(plain)]
        return [*ids, spec.ids[spec.eos_token]]

    return lambda texts: list(map(encode, texts))
