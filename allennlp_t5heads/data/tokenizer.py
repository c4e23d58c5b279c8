"""The documented home of `TextTokenizer`."""

from allennlp_t5heads.tokenization.tokenizer import TextTokenizer  # noqa: F401
