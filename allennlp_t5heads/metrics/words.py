"""What each score takes for a word, in any script."""

import re
import string
import unicodedata
from typing import List, Sequence

import regex

_KANA = r"\p{Hiragana}\p{Katakana}"
_UNSPACED = rf"\p{{Han}}{_KANA}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}\p{{Tibetan}}"
_UNSPACED_LETTER = rf"[[\p{{L}}\p{{Nl}}]&&[{_UNSPACED}]]"
_SPACED_LETTER = rf"[[\p{{L}}\p{{Nd}}]--{_UNSPACED_LETTER}]"
_MARKS = r"[[\p{Mn}\p{Mc}]--\p{Variation_Selector}]*"  # accents and vowel signs, but not emoji's
_LONE_LETTER = regex.compile(f"(?V1){_UNSPACED_LETTER}{_MARKS}")
_ROUGE_TOKEN = regex.compile(f"{_LONE_LETTER.pattern}|(?:{_SPACED_LETTER}{_MARKS})+")
_SENTENCE_END = regex.compile(r"(?<=[.!?])\s+(?!\p{Ll})|(?<=[。！？।])|(?<=\s[.!?])\s+")
# The two ranges are East Asian punctuation and full-width forms.
_BEYOND_LATIN = regex.compile(r"(?V1)[\p{L}--\p{Latin}--\p{Common}]|[\u3000-\u303f\uff00-\uffef]")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def bleu_tokenizer_for(references: Sequence[str]) -> str:
    """sacreBLEU's tokenizer for these texts. It needs no extra, so every install agrees."""
    text = "".join(references)
    letters, han, kana, unspaced = (
        regex.subn(f"[{characters}]", "", text)[1]
        for characters in (r"\p{L}", r"\p{Han}", _KANA, _UNSPACED)
    )
    if 4 * unspaced <= letters:
        return "13a"
    return "zh" if 2 * han > unspaced > 10 * kana else "char"


class RougeTokenizer:
    """Words in any script, and single letters in scripts that are written without spaces.

    rouge-score's own keeps only a-z and 0-9. On text with no other letters or digits, they agree.
    """

    def __init__(self, stemming: bool = False) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._stemmer = DefaultTokenizer(use_stemmer=True) if stemming else None

    def tokenize(self, text: str) -> List[str]:
        words = _ROUGE_TOKEN.findall(unicodedata.normalize("NFC", text.lower()))
        if self._stemmer is None:
            return words
        return [self._stemmer.tokenize(word)[0] if word.isascii() else word for word in words]


def sentence_lines(text: str) -> str:
    """rougeLsum takes a line for a sentence, and most T5 vocabularies cannot write a newline."""
    return text if "\n" in text.strip() else _SENTENCE_END.sub("\n", text)


def answer_words(answers: Sequence[str]) -> List[List[str]]:
    """The words of one question's answers: SQuAD's in Latin script, and MLQA's in any other."""
    texts = [text.lower().translate(_NO_PUNCTUATION) for text in answers]
    if not _BEYOND_LATIN.search("".join(texts)):
        return [re.sub(r"\b(a|an|the)\b", " ", text).split() for text in texts]
    # MLQA drops the Arabic article, even within a word.
    texts = [regex.sub(r"\p{P}", "", text).replace("ال", " ") for text in texts]
    return [_LONE_LETTER.sub(r" \g<0> ", text).split() for text in texts]
