"""A checkpoint with fewer or more tokens: its tokenizer and its rows change together."""

import re
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, Sequence, Set, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.weight_names import EMBEDDINGS, OUTPUT_MATRIX
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.extending import extend
from allennlp_t5heads.tokenization.spec import SPACE
from allennlp_t5heads.tokenization.trimming import needed_ids, restrict, trimmable_model, used_ids

_TOKEN_ID_KEYS = ("pad_token_id", "eos_token_id", "decoder_start_token_id")


def trim(
    checkpoint: Checkpoint, texts: Iterable[str], all_scripts: bool = True
) -> Tuple[Checkpoint, int]:
    """The checkpoint with only the tokens that these texts need, and how many the texts use."""
    tokenizer, geometry = checkpoint.tokenizer, checkpoint.geometry
    trimmable_model(tokenizer)  # refuses before any text is read
    used = used_ids(tokenizer, texts, checkpoint.prefix)
    if not used:
        raise InputError("The data files hold no text, so they say nothing of what to keep.")
    used |= used_ids(tokenizer, _texts_of_readers(checkpoint.config), "")
    model_ids = {key: getattr(geometry, key) for key in _TOKEN_ID_KEYS}
    settings = {key: value for key, value in checkpoint.generation.items() if _holds_ids(key)}
    named = _ids_in([*model_ids.values(), *settings.values()])
    # Some tokenizers end in sentinels that the model has no rows for.
    size = min(geometry.vocab_size, len(tokenizer))
    kept = sorted(i for i in needed_ids(tokenizer, used | named, all_scripts) if i < size)

    new_ids, rows = {old: new for new, old in enumerate(kept)}, torch.tensor(kept)
    trimmed = _with_rows(
        checkpoint, lambda name, matrix: matrix[rows], **_renumbered(model_ids, new_ids)
    )
    generation = {**checkpoint.generation, **_renumbered(settings, new_ids)}
    return trimmed.replace(tokenizer=restrict(tokenizer, kept), generation=generation), len(used)


def _texts_of_readers(config: Mapping[str, Any]) -> Iterator[str]:
    """What an archive's readers add to the data: prefixes, templates and labels."""
    for name in ("dataset_reader", "validation_dataset_reader"):
        reader = config.get(name) or {}
        for keys in (reader, *(reader.get("parts") or {}).values()):
            if keys is not config.get("dataset_reader"):  # Its prefix goes before every text.
                yield keys.get("source_prefix") or ""
            yield from re.split(r"{[^{}]*}", keys.get("source_template") or "")
            labels = keys.get("target_labels") or []
            yield from map(str, labels.values() if isinstance(labels, dict) else labels)


def add_tokens(checkpoint: Checkpoint, tokens: Sequence[str]) -> Checkpoint:
    """The checkpoint with those of `tokens` that it lacks. They take its spare rows first."""
    old, new = checkpoint.tokenizer, extend(checkpoint.tokenizer, tokens)
    trained = min(len(old), checkpoint.geometry.vocab_size)
    size = max(len(new), checkpoint.geometry.vocab_size)
    silent = {old.eos_id, *old.start_ids, old.spec.ids.get(SPACE)}
    spellings = old.encode(new.spec.tokens[len(old) :])

    def extended(name: str, matrix: Tensor) -> Tensor:
        matrix = torch.cat([matrix, matrix.new_zeros(size - len(matrix), matrix.size(1))])
        # The mean row's logit is the mean logit, so a new token never beats the best old one.
        matrix[trained : len(new)] = matrix[:trained].mean(0)
        is_output = EMBEDDINGS if checkpoint.geometry.tie_word_embeddings else OUTPUT_MATRIX
        if name != is_output:  # as an input, a token starts as what it was spelled with before
            for index, ids in enumerate(spellings, len(old)):
                matrix[index] = matrix[[i for i in ids if i not in silent] or [index]].mean(0)
        return matrix

    return _with_rows(checkpoint, extended).replace(tokenizer=new)


def with_vocab_size(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """Cuts spare rows, or adds rows that start as the mean of the old. The tokenizer stays."""

    def resized(name: str, matrix: Tensor) -> Tensor:
        added = matrix.mean(0).expand(max(size - len(matrix), 0), -1)
        return torch.cat([matrix[:size], added])

    return _with_rows(checkpoint, resized)


def _with_rows(
    checkpoint: Checkpoint, change: Callable[[str, Tensor], Tensor], **token_ids: int
) -> Checkpoint:
    """Changes each matrix that has a row for every token. Shape: (vocab_size, hidden_size)."""
    changed = {
        name: change(name, weight)
        for name, weight in checkpoint.weights.items()
        if name.endswith((EMBEDDINGS, OUTPUT_MATRIX))
    }
    geometry = checkpoint.geometry.replace(vocab_size=len(changed[EMBEDDINGS]), **token_ids)
    return checkpoint.replace(geometry=geometry, weights={**checkpoint.weights, **changed})


def _holds_ids(generation_key: str) -> bool:
    return generation_key.endswith(("_token_id", "_ids", "suppress_tokens"))


def _ids_in(value: Any) -> Set[int]:
    if isinstance(value, list):
        return set().union(*map(_ids_in, value))
    return set() if value is None else {value}


def _renumbered(value: Any, new_ids: Dict[int, int]) -> Any:
    if isinstance(value, dict):
        return {key: _renumbered(item, new_ids) for key, item in value.items()}
    if isinstance(value, list):
        return [_renumbered(item, new_ids) for item in value]
    return new_ids.get(value)
