"""A checkpoint with fewer or more tokens: its tokenizer and its rows change together."""

from functools import partial
from typing import Any, Callable, Dict, Sequence, Set

import torch
from torch import Tensor

from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.weight_names import EMBEDDINGS, OUTPUT_MATRIX
from allennlp_t5heads.layers.lazy import LazyTensor, LazyWeights, entries_of
from allennlp_t5heads.modules.encoder_decoder import with_rows
from allennlp_t5heads.tokenization.extending import extend
from allennlp_t5heads.tokenization.spec import SPACE
from allennlp_t5heads.tokenization.trimming import needed_ids, restrict, used_ids


def trim(checkpoint: Checkpoint, used: Set[int], all_scripts: bool = True) -> Checkpoint:
    """The checkpoint with only these tokens, those of its task, and those that spell any word."""
    tokenizer, geometry, task = checkpoint.tokenizer, checkpoint.geometry, checkpoint.task
    used = used | used_ids(tokenizer, [*task.fixed_texts(), task.no_answer or ""])
    settings = {key: value for key, value in checkpoint.generation.items() if _holds_ids(key)}
    named = _ids_in([*geometry.token_ids.values(), *settings.values()])
    # Some tokenizers end in sentinels that the model has no rows for.
    size = min(geometry.vocab_size, len(tokenizer))
    kept = sorted(i for i in needed_ids(tokenizer, used | named, all_scripts) if i < size)

    new_ids, rows = {old: new for new, old in enumerate(kept)}, torch.tensor(kept)
    trimmed = _changed(
        checkpoint,
        len(kept),
        lambda _, table: table.read()[rows],
        **_renumbered(geometry.token_ids, new_ids),
    )
    generation = {**checkpoint.generation, **_renumbered(settings, new_ids)}
    return trimmed.replace(tokenizer=restrict(tokenizer, kept), generation=generation)


def add_tokens(checkpoint: Checkpoint, tokens: Sequence[str]) -> Checkpoint:
    """The checkpoint with those of `tokens` that it lacks. They take its spare rows first."""
    old, new = checkpoint.tokenizer, extend(checkpoint.tokenizer, tokens)
    trained = min(len(old), checkpoint.geometry.vocab_size)
    silent = {old.eos_id, *old.start_ids, old.spec.ids.get(SPACE)}
    spellings = [
        [index for index in ids if index < trained and index not in silent]
        for ids in old.encode(new.spec.tokens[trained:])
    ]
    output = EMBEDDINGS if checkpoint.geometry.tie_word_embeddings else OUTPUT_MATRIX

    def extended(name: str, table: LazyTensor) -> Tensor:
        rows = with_rows(table.read()[:trained], len(new), spellings, is_output=name == output)
        return torch.cat([rows, table.read(rows=slice(len(new), None))])

    size = max(len(new), checkpoint.geometry.vocab_size)
    return _changed(checkpoint, size, extended).replace(tokenizer=new)


def with_vocab_size(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """Cuts spare rows, or adds some for tokens that the tokenizer has already."""
    return _changed(checkpoint, size, lambda _, table: with_rows(table.read(), size))


def _changed(
    checkpoint: Checkpoint, size: int, change: Callable[[str, LazyTensor], Tensor], **token_ids: int
) -> Checkpoint:
    """Each matrix with a row for every token becomes [size, hidden_size], as it is read."""
    weights = entries_of(checkpoint.weights)
    for name, table in weights.items():
        if name.endswith((EMBEDDINGS, OUTPUT_MATRIX)):
            shape = (size, *table.shape[1:])
            weights[name] = LazyTensor(shape, table.dtype, partial(change, name, table))
    geometry = checkpoint.geometry.replace(vocab_size=size, **token_ids)
    return checkpoint.replace(geometry=geometry, weights=LazyWeights(weights))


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
