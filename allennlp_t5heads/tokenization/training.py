"""Learns a subword vocabulary from text, for a model that starts from nothing."""

import json
from typing import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from allennlp_t5heads.compat.tokenizers import portable
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.spec import SPACE, AddedToken, TokenizerSpec, template
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

MAX_SIZE = 1_000_000
_SPECIAL_TOKENS = _PAD, _EOS, _UNKNOWN = ("<pad>", "</s>", "<unk>")
# Letters, digits and punctuation never share a token, so "dog" and "dog." share one for the word.
# Runs are capped because a merge costs time in the length of the run that it is in.
_KINDS = (r"[\p{L}\p{M}]", r"\p{N}", rf"[^\p{{L}}\p{{M}}\p{{N}}{SPACE}]")
_RUN = "|".join(f"{SPACE}?{kind}{{1,64}}" for kind in _KINDS)


def train_tokenizer(texts: Iterable[str], size: int, sentinels: int = 0) -> TextTokenizer:
    """At most `size` tokens by byte-pair encoding, which unlike unigram training is repeatable."""
    if size > MAX_SIZE:
        raise InputError(f"--size is {size:,}, but may be at most {MAX_SIZE:,}.")
    backend = _untrained()
    special = [*_SPECIAL_TOKENS, *(f"<extra_id_{n}>" for n in range(min(sentinels, size)))]
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=special, show_progress=False)
    backend.train_from_iterator(texts, trainer)

    description = json.loads(backend.to_str())
    ids = description["model"]["vocab"]
    learned = len(ids)
    if learned == len(special):
        raise InputError("The data files hold no text to learn a tokenizer from.")
    if learned > size:
        raise InputError(
            f"--size {size} is too small: the data's distinct characters and the special tokens "
            f"alone need {learned}. Pass a larger size."
        )
    names = ("truncation", "normalizer", "pre_tokenizer", "model", "decoder")
    stages = {name: portable(description[name]) for name in names}
    stages["post_processor"] = template([], _EOS, ids)
    return TextTokenizer(TokenizerSpec(stages, list(map(AddedToken, special))))


def _untrained() -> Tokenizer:
    backend = Tokenizer(models.BPE(unk_token=_UNKNOWN, fuse_unk=True))
    # Only white space is tidied. NFKC, which T5 uses, would change "…" and Chinese punctuation.
    backend.normalizer = normalizers.Sequence(
        [normalizers.Replace(Regex(r"[ \t\r\n]+"), " "), normalizers.Strip()]
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Split(Regex(_RUN), "isolated")]
    )
    backend.decoder = decoders.Metaspace()
    return backend
