"""From a folder to token ids and back; training, trimming and extending a vocabulary."""

from allennlp_t5heads.tokenization.tokenizer import UNKNOWN, TextTokenizer, add_tokens_remedy

__all__ = ["UNKNOWN", "TextTokenizer", "add_tokens_remedy"]
