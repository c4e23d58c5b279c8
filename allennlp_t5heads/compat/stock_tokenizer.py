"""Keeps AllenNLP's `pretrained_transformer` tokenizer and indexer working on both stacks."""

from typing import Any

from allennlp.common import cached_transformers
from transformers import PreTrainedTokenizerBase

_stock_get_tokenizer = cached_transformers.get_tokenizer


def _get_tokenizer(model_name: str, **kwargs: Any) -> PreTrainedTokenizerBase:
    # Constructors ignored this argument until transformers 4.48, and have refused it since.
    kwargs.pop("add_special_tokens", None)
    return _stock_get_tokenizer(model_name, **kwargs)


def _encode_plus(self: Any, text: str, text_pair: Any = None, **kwargs: Any) -> Any:
    return self(text, text_pair, **kwargs)


def repair() -> None:
    """Put the replacements in place."""
    cached_transformers.get_tokenizer = _get_tokenizer
    if not hasattr(PreTrainedTokenizerBase, "encode_plus"):
        PreTrainedTokenizerBase.encode_plus = _encode_plus
