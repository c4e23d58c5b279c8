"""Keeps AllenNLP's `pretrained_transformer` tokenizer and indexer working on both stacks."""

from importlib import import_module
from typing import Any
from urllib.parse import urljoin

from allennlp.common import cached_transformers
from transformers import PreTrainedTokenizerBase

_stock_get_tokenizer = cached_transformers.get_tokenizer


def _get_tokenizer(model_name: str, **kwargs: Any) -> PreTrainedTokenizerBase:
    # Constructors ignored this argument until transformers 4.48, and have refused it since.
    kwargs.pop("add_special_tokens", None)
    return _stock_get_tokenizer(model_name, **kwargs)


def _encode_plus(self: Any, text: str, text_pair: Any = None, **kwargs: Any) -> Any:
    return self(text, text_pair, **kwargs)


def _follow_relative_redirects(hub: Any) -> None:
    """The hub redirects small files to a bare path, which transformers 4.20 takes for a URL."""
    stock_http_get = hub.http_get

    def http_get(url: str, *args: Any, **kwargs: Any) -> None:
        stock_http_get(urljoin(hub.HUGGINGFACE_CO_RESOLVE_ENDPOINT, url), *args, **kwargs)

    hub.http_get = http_get


def repair() -> None:
    """Put the replacements in place."""
    cached_transformers.get_tokenizer = _get_tokenizer
    if not hasattr(PreTrainedTokenizerBase, "encode_plus"):
        PreTrainedTokenizerBase.encode_plus = _encode_plus
    hub = import_module("transformers.utils.hub")
    if hasattr(hub, "get_from_cache"):
        _follow_relative_redirects(hub)
