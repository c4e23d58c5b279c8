"""A tokenizer as plain values, whichever files it came from."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Dict, List, Optional, Union

from allennlp_t5heads.compat.tokenizers import Json, sentencepiece_schema

SPACE = "▁"  # how SentencePiece writes a space
SENTINEL = re.compile(SPACE + r"?<extra_id_(\d+)>")
BYTE_PIECES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
# ByT5 was pretrained with its last bytes as sentinels. These are the ones that no UTF-8 text holds.
BYTE_SENTINELS = list(BYTE_PIECES)[:0xF4:-1]


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole in the text, before the rest is split."""

    content: str
    special: bool = True
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


@dataclass(frozen=True)
class TokenizerSpec:
    """Everything that decides a tokenizer's ids and text."""

    # The bytes of a spiece.model, the stages of a tokenizer.json, or None for ByT5.
    model: Union[bytes, Json, None]
    added: List[AddedToken]  # those that the model lacks take the next ids, in this order
    pad_token: str = "<pad>"
    eos_token: str = "</s>"
    unk_token: Optional[str] = "<unk>"
    model_max_length: Optional[int] = None

    @cached_property
    def ids(self) -> Dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @cached_property
    def tokens(self) -> List[str]:
        """Every token, at the index of its id."""
        tokens = model_tokens(self.model)
        known = set(tokens)
        return tokens + [token.content for token in self.added if token.content not in known]

    def added_entries(self) -> List[Json]:
        """The added tokens as a tokenizer.json lists them."""
        return [{"id": self.ids[token.content], **vars(token)} for token in self.added]


def parse_spiece(model: Any) -> Any:
    return sentencepiece_schema().ModelProto.FromString(model)


def edited_spiece(proto: Any) -> bytes:
    """The file for a parsed spiece.model whose pieces have been changed."""
    proto.trainer_spec.vocab_size = len(proto.pieces)
    if hasattr(proto, "self_test_data"):  # the library refuses a model that splits these otherwise
        proto.ClearField("self_test_data")
    return proto.SerializeToString()


def model_tokens(model: Union[bytes, Json, None]) -> List[str]:
    """The tokens that come before any added ones, at the index of their ids."""
    if model is None:
        return ["<pad>", "</s>", "<unk>", *BYTE_PIECES]
    if isinstance(model, bytes):
        return [piece.piece for piece in parse_spiece(model).pieces]
    vocabulary = model["model"]["vocab"]
    if isinstance(vocabulary, list):
        return [piece for piece, _ in vocabulary]
    return sorted(vocabulary, key=vocabulary.__getitem__)


def steps_of(stage: Optional[Json]) -> List[Json]:
    """The steps of one stage of a tokenizer.json, be it a sequence, one step or none."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    (steps,) = (value for value in stage.values() if isinstance(value, list))
    return [step for part in steps for step in steps_of(part)]


def replacing(pattern: str, content: str) -> Json:
    """The normaliser step that replaces each match of a regular expression."""
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def shielded(steps: List[Json], pattern: str, content: str, number: int) -> List[Json]:
    """Normaliser steps that never see `pattern`. It passes them as a private-use character."""
    stand_in = chr(0xF0000 + number % 0xFFFE)
    return [replacing(pattern, stand_in), *steps, replacing(stand_in, content)]


def template(start: List[str], end: str, ids: Dict[str, int]) -> Json:
    """The post-processor that puts these tokens around every text."""
    *before, after = ({"SpecialToken": {"id": name, "type_id": 0}} for name in (*start, end))
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*before, first, after],
        "pair": [*before, first, after, second, after],
        "special_tokens": {
            name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in (*start, end)
        },
    }


def is_format_1(stages: Json) -> bool:
    """Whether archives of format 1, or their exports, wrote this. The library writes the key."""
    return "truncation" not in stages
