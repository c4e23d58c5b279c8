"""Chooses the tokens that some texts need, and makes a tokenizer of only those."""

import dataclasses
import unicodedata
from typing import Dict, Iterable, List, Set

from more_itertools import chunked

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.spec import (
    BYTE_PIECES,
    SPACE,
    Json,
    TokenizerSpec,
    model_tokens,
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
    model = trimmable_pipeline(tokenizer.spec)["model"]
    tokens = tokenizer.spec.tokens()
    ids = {token: index for index, token in enumerate(tokens)}
    scripts = {_script(character) for index in used for character in tokens[index]} | {""}

    needed = used | tokenizer.sentinel_ids | {token.id for token in tokenizer.spec.added}
    for index, token in enumerate(tokens):
        # A character that was only ever seen to begin a word has no piece but "▁" and itself.
        is_character = len(token) == 1 or (
            len(token) == 2 and token[0] == SPACE and token[1] not in ids
        )
        if is_character and (all_scripts or _script(token[-1]) in scripts):
            needed.add(index)
    if model.get("byte_fallback"):
        needed.update(ids[piece] for piece in BYTE_PIECES if piece in ids)
    if model["type"] == "BPE":
        return needed | _ingredients(model, needed)
    # The penalty for an unknown character is set by the lowest score, so that must stay.
    scores = [score for _, score in model["vocab"]]
    return needed | {scores.index(min(scores))}


def restrict(tokenizer: TextTokenizer, kept: List[int]) -> TextTokenizer:
    """A tokenizer whose token i is this one's token `kept[i]`. `kept` is in rising order."""
    pipeline = trimmable_pipeline(tokenizer.spec)
    new_ids = {old: new for new, old in enumerate(kept)}
    model, tokens = dict(pipeline["model"]), model_tokens(pipeline)
    inside = [index for index in kept if index < len(tokens)]
    if model["type"] == "BPE":
        vocabulary = model["vocab"] = {tokens[index]: new_ids[index] for index in inside}
        model["merges"] = [m for m in model["merges"] if m.replace(" ", "") in vocabulary]
    else:
        model["vocab"] = [model["vocab"][index] for index in inside]
        model["unk_id"] = new_ids.get(model["unk_id"])
    closing = _renumbered(pipeline["post_processor"], new_ids)
    added = [token for token in tokenizer.spec.added if token.id in new_ids]
    spec = dataclasses.replace(
        tokenizer.spec,
        pipeline={**pipeline, "model": model, "post_processor": closing},
        added=[dataclasses.replace(token, id=new_ids[token.id]) for token in added],
        sentencepiece_model=None,  # it would still give the old ids
    )
    return TextTokenizer(spec)


def trimmable_pipeline(spec: TokenizerSpec) -> Json:
    """The tokenizer's stages, or an error that says why it cannot be trimmed."""
    if spec.pipeline is None:
        raise InputError(
            "ByT5 cannot be trimmed: its tokens are the 256 bytes, whose ids are fixed, and they "
            "hold under 1% of its parameters. Use it as it is."
        )
    model = spec.pipeline["model"]
    marks_pieces = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type") not in ("Unigram", "BPE") or marks_pieces:
        raise InputError("Only a SentencePiece or plain byte-pair tokenizer can be trimmed.")
    return spec.pipeline


def _script(character: str) -> str:
    """LATIN, CJK, DEVANAGARI and so on for a letter or mark; empty for what all scripts share."""
    if unicodedata.category(character)[0] not in "LM":
        return ""
    return unicodedata.name(character, "UNNAMED").split()[0]


def _ingredients(model: Json, needed: Set[int]) -> Set[int]:
    """Byte-pair encoding reaches a token only through the smaller ones that merge into it."""
    ids = model["vocab"]
    parts: Dict[int, List[int]] = {}
    for left, right in (merge.split(" ") for merge in model["merges"]):
        parts.setdefault(ids[left + right], []).extend((ids[left], ids[right]))
    found, waiting = set(), list(needed)
    while waiting:
        index = waiting.pop()
        found.add(index)
        waiting += parts.pop(index, [])
    return found


def _renumbered(post_processor: Json, new_ids: Dict[int, int]) -> Json:
    result = dict(post_processor)
    for key in ("cls", "sep"):  # RoBERTa's form, as in CodeT5
        if key in result:
            result[key] = [result[key][0], new_ids[result[key][1]]]
    if "special_tokens" in result:
        result["special_tokens"] = {
            name: {**entry, "ids": [new_ids[index] for index in entry["ids"]]}
            for name, entry in result["special_tokens"].items()
        }
    return result
