"""Chooses the tokens that some texts need, and makes a tokenizer of only those."""

import dataclasses
import unicodedata
from typing import Dict, Iterable, List, Set, Union

from more_itertools import chunked

from allennlp_t5heads.compat.tokenizers import Json
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.conversion import pieces_as_json
from allennlp_t5heads.tokenization.spec import (
    BYTE_PIECES,
    SPACE,
    edited_spiece,
    parse_spiece,
    template,
)
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

_TEXTS_PER_BATCH = 1024


def used_ids(tokenizer: TextTokenizer, texts: Iterable[str], prefix: str = "") -> Set[int]:
    """The ids in these texts. Each may be a source or a target, so it also gets the prefix."""
    used: Set[int] = set()
    for batch in chunked(texts, _TEXTS_PER_BATCH):
        prefixed = [prefix + text for text in batch] if prefix else []
        used.update(*tokenizer.encode(batch + prefixed))
    return used


def needed_ids(tokenizer: TextTokenizer, used: Set[int], all_scripts: bool = True) -> Set[int]:
    """The used ids, the special ones, and enough others to spell words that the texts lack."""
    spec, model = tokenizer.spec, trimmable_model(tokenizer)
    labels = tokenizer.pieces(used)
    scripts = {_script(character) for label in labels for character in label} | {""}
    # In a byte-level vocabulary a character stands for a byte, and every script needs those.
    all_scripts = all_scripts or "ByteLevel" in str(
        isinstance(spec.model, dict) and spec.model["decoder"]
    )

    needed = used | tokenizer.sentinel_ids | {spec.ids[token.content] for token in spec.added}
    for index, token in enumerate(spec.tokens):
        # A character that was only ever seen to begin a word has no piece but "▁" and itself.
        is_character = len(token) == 1 or (
            len(token) == 2 and token[0] == SPACE and token[1] not in spec.ids
        )
        if token in BYTE_PIECES or is_character and (all_scripts or _script(token[-1]) in scripts):
            needed.add(index)
    if model["type"] == "BPE":
        # What no merge makes is a single character or a symbol that someone put in by hand.
        merged = {"".join(_halves(merge)) for merge in model["merges"]}
        needed |= {
            i for token, i in model["vocab"].items() if len(token) > 1 and token not in merged
        }
        return needed | _ingredients(model, needed)
    # A score of 0 marks a symbol that someone put in by hand. The penalty for an unknown
    # character is set by the lowest score, so that piece must stay too.
    scores = [score for _, score in model["vocab"]]
    return (
        needed | {i for i, score in enumerate(scores) if score == 0} | {scores.index(min(scores))}
    )


def restrict(tokenizer: TextTokenizer, kept: List[int]) -> TextTokenizer:
    """A tokenizer whose token i is this one's token `kept[i]`. `kept` is in rising order."""
    spec = tokenizer.spec
    ids = {spec.tokens[old]: new for new, old in enumerate(kept)}
    smaller: Union[bytes, Json]
    if isinstance(spec.model, dict):
        model = dict(spec.model["model"])
        if model["type"] == "BPE":
            model["vocab"] = {token: ids[token] for token in model["vocab"] if token in ids}
            model["merges"] = [merge for merge in model["merges"] if "".join(_halves(merge)) in ids]
        else:
            model["vocab"] = [entry for entry in model["vocab"] if entry[0] in ids]
            model["unk_id"] = ids.get(spec.tokens[model["unk_id"] or 0])
        start = [spec.tokens[index] for index in tokenizer.start_ids]
        smaller = {
            **spec.model,
            "model": model,
            "post_processor": template(start, spec.eos_token, ids),
        }
    else:
        whole, proto = parse_spiece(spec.model), parse_spiece(spec.model)
        proto.ClearField("pieces")
        proto.pieces.extend(piece for piece in whole.pieces if piece.piece in ids)
        smaller = edited_spiece(proto)
    added = [token for token in spec.added if token.content in ids]
    return TextTokenizer(dataclasses.replace(spec, model=smaller, added=added))


def trimmable_model(tokenizer: TextTokenizer) -> Json:
    """The pieces as a tokenizer.json holds them, or an error if they cannot be trimmed."""
    source = tokenizer.spec.model
    if source is None:
        raise InputError(
            "ByT5 cannot be trimmed: its tokens are the 256 bytes, whose ids are fixed, and they "
            "hold under 1% of its parameters. Use it as it is."
        )
    model = pieces_as_json(parse_spiece(source)) if isinstance(source, bytes) else source["model"]
    marks_pieces = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type") not in ("Unigram", "BPE") or marks_pieces:
        raise InputError("Only a SentencePiece or plain byte-pair tokenizer can be trimmed.")
    return model


def is_trimmable(tokenizer: TextTokenizer) -> bool:
    try:
        return bool(trimmable_model(tokenizer))
    except InputError:
        return False


def _script(character: str) -> str:
    """LATIN, CJK, DEVANAGARI and so on for a letter or mark; empty for what all scripts share."""
    if unicodedata.category(character)[0] not in "LM":
        return ""
    return unicodedata.name(character, "UNNAMED").split()[0]


def _ingredients(model: Json, needed: Set[int]) -> Set[int]:
    """Byte-pair encoding reaches a token only through the smaller ones that merge into it."""
    ids = model["vocab"]
    parts: Dict[int, List[int]] = {}
    for left, right in map(_halves, model["merges"]):
        parts.setdefault(ids[left + right], []).extend((ids[left], ids[right]))
    found, waiting = set(), list(needed)
    while waiting:
        index = waiting.pop()
        found.add(index)
        waiting += parts.pop(index, [])
    return found


def _halves(merge: Union[str, List[str]]) -> List[str]:
    return merge.split(" ") if isinstance(merge, str) else merge
