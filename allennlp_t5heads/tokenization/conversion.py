"""Writes a spiece.model as a tokenizer.json, the only form that transformers 5 runs unchanged."""

import base64
import re
import unicodedata
from functools import lru_cache
from typing import Any, List

from tokenizers.normalizers import Precompiled

from allennlp_t5heads.compat.tokenizers import Json, portable, runnable
from allennlp_t5heads.tokenization.spec import (
    SPACE,
    AddedToken,
    TokenizerSpec,
    parse_spiece,
    replacing,
    shielded,
    template,
)

_BREAK = "\ufff0"  # an unassigned character that ends a grapheme


def as_tokenizer_json(spec: TokenizerSpec, model: bytes) -> Json:
    proto = parse_spiece(model)
    own = [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
    added = [{**entry, "normalized": False} for entry in spec.added_entries()]
    pieces = pieces_as_json(proto)
    # No merge leads to a user-defined symbol, so it is matched in the normalised text.
    whole = [name for name in own if len(name) > 1 and pieces["type"] == "BPE"]
    for name in whole:
        added.append({"id": spec.ids[name], **vars(AddedToken(name, False, normalized=True))})

    settings = proto.normalizer_spec
    normalizers = _character_map(settings, own) if settings.precompiled_charsmap else []
    if settings.remove_extra_whitespaces:
        normalizers.append(replacing(r"\A +| +\z| (?= )", ""))
    spaces = {
        "type": "Metaspace",
        "replacement": SPACE,
        "add_prefix_space": settings.add_dummy_prefix,
    }
    # Without this, the text "<0x41>" would be taken for the byte.
    pattern = {"Regex": "<(?=0x[0-9A-F]{2}>)"}
    splitters = [
        {"type": "Split", "pattern": pattern, "behavior": "MergedWithPrevious", "invert": False}
    ]
    if whole and settings.add_dummy_prefix:
        # Metaspace would put a space after each of these. They are normalised too, so they must
        # not gain the first space. No step may follow: the library fails after such an insertion.
        bare = "|".join(re.escape(name) for name in whole if name[0] != SPACE)
        normalizers += [replacing(" ", SPACE), replacing(rf"\A(?!(?:{bare})\z)", SPACE)]
    else:
        if settings.add_dummy_prefix:  # Metaspace adds none to a text that begins with a space
            normalizers.append(replacing(rf"\A[ {SPACE}]", "  "))
        splitters.insert(0, {**spaces, "split": not any(SPACE in t[1:] for t in spec.tokens)})
    stages = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": pieces,
        "post_processor": template([], spec.eos_token, spec.ids),
        "decoder": spaces,
    }
    stages = with_byte_fallback(stages) if proto.trainer_spec.byte_fallback else stages
    stages = {name: portable(stage) for name, stage in stages.items()}
    return runnable({"truncation": None, "added_tokens": added, **stages})


def with_byte_fallback(stages: Json) -> Json:
    """Stages that spell an unknown character in byte pieces, and read those back."""
    decoder = stages["decoder"]
    if decoder and "ByteFallback" not in str(decoder):
        decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, decoder]}
    return {**stages, "model": {**stages["model"], "byte_fallback": True}, "decoder": decoder}


def pieces_as_json(proto: Any) -> Json:
    """The `model` stage of a tokenizer.json."""
    unknown = [piece.type == piece.UNKNOWN for piece in proto.pieces].index(True)
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        scored = [[piece.piece, piece.score] for piece in proto.pieces]
        return {"type": "Unigram", "vocab": scored, "unk_id": unknown}
    # SentencePiece joins any two pieces that make a third, in the order of the third's score.
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    return {
        "type": "BPE",
        "vocab": {piece.piece: index for index, piece in enumerate(proto.pieces)},
        "merges": [
            f"{piece[:cut]} {piece[cut:]}"
            for piece in sorted(scores, key=scores.__getitem__, reverse=True)
            for cut in range(1, len(piece))
            if piece[:cut] in scores and piece[cut:] in scores
        ],
        "unk_token": proto.pieces[unknown].piece,
        "fuse_unk": True,
    }


def _character_map(settings: Any, own_symbols: List[str]) -> List[Json]:
    """SentencePiece's normaliser.

    The `tokenizers` form replaces a whole grapheme by the first rule that fits its beginning, and
    so loses marks. Here it sees one character at a time, and NFC then joins letters and marks.
    """
    rules = settings.precompiled_charsmap
    steps = [
        replacing(
            r"(?!\A)(?=[\p{M}\u0e33\u0eb3\u200c\u200d\uff9e\uff9f\x{1f3fb}-\x{1f3ff}\n])", _BREAK
        ),
        {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(rules).decode()},
    ]
    normalize = Precompiled(rules).normalize_str
    if normalize("e\u0301") == "é":
        steps += [replacing(_composing_break(), ""), {"type": "NFC"}]
    steps.append(replacing(_BREAK, ""))
    # SentencePiece leaves its user-defined symbols alone, such as an added line break.
    changed = [name for name in own_symbols if normalize(name) != name.replace(SPACE, " ")]
    for number, name in enumerate(changed):
        steps = shielded(steps, re.escape(name), name, number)
    return steps


@lru_cache(maxsize=None)
def _composing_break() -> str:
    """A pattern for the breaks inside a fully decomposed letter."""
    letters = (unicodedata.normalize("NFD", chr(code)) for code in range(0x3100))
    parts = [letter for letter in letters if len(letter) > 1]
    before = "".join(sorted({character for letter in parts for character in letter[:-1]}))
    after = "".join(sorted({character for letter in parts for character in letter[1:]}))
    return f"(?<=[{re.escape(before)}]){_BREAK}(?=[{after}])"
