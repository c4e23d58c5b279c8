"""Scores of texts against their references, and running means, over all processes."""

import logging
import re
import string
import unicodedata
from collections import Counter
from itertools import zip_longest
from statistics import fmean
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, TypeVar

import regex
import torch.distributed
from allennlp.common.util import is_distributed

from allennlp_t5heads.errors import InputError

logger = logging.getLogger(__name__)

METRIC_NAMES = ("bleu", "chrf", "rouge", "accuracy", "macro_f1", "squad")
ROUGE_TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")

_KANA = r"\p{Hiragana}\p{Katakana}"
_UNSPACED = rf"\p{{Han}}{_KANA}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}\p{{Tibetan}}"
_UNSPACED_LETTER = rf"[[\p{{L}}\p{{Nl}}]&&[{_UNSPACED}]]"
_SPACED_LETTER = rf"[[\p{{L}}\p{{Nd}}]--{_UNSPACED_LETTER}]"
_MARKS = r"[[\p{Mn}\p{Mc}]--\p{Variation_Selector}]*"  # accents and vowel signs, but not emoji's
_ROUGE_TOKEN = regex.compile(f"(?V1){_UNSPACED_LETTER}{_MARKS}|(?:{_SPACED_LETTER}{_MARKS})+")
_SENTENCE_END = regex.compile(r"(?<=[.!?])\s+(?!\p{Ll})|(?<=[。！？।])|(?<=\s[.!?])\s+")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)

T = TypeVar("T")


class _Example(NamedTuple):
    prediction: str
    references: List[str]
    part: Optional[str]


class TextMetrics:
    """Collects decoded predictions with their references, and scores them as one corpus."""

    def __init__(
        self, names: Sequence[str], bleu_tokenizer: str = "13a", rouge_stemming: bool = False
    ) -> None:
        if isinstance(names, str) or not set(names) <= set(METRIC_NAMES):
            raise InputError(
                f"`metrics` is {names!r}: give a list drawn from {METRIC_NAMES}. 'rouge' reports "
                f"{', '.join(ROUGE_TYPES)}, and 'squad' reports exact_match and f1."
            )
        self.names = list(names)
        self.bleu_tokenizer = bleu_tokenizer
        self.rouge_stemming = rouge_stemming
        self.signatures: Dict[str, str] = {}  # the settings to quote with the latest scores
        self._examples: List[_Example] = []
        self._checked_script = False
        if "bleu" in names and bleu_tokenizer != "13a":
            _make_bleu(bleu_tokenizer)  # fail now, rather than after the first epoch

    def __call__(
        self,
        predictions: List[str],
        references: List[List[str]],
        parts: Optional[Sequence[Optional[str]]] = None,
    ) -> None:
        if len(predictions) != len(references):
            raise ValueError(f"{len(predictions)} predictions for {len(references)} references")
        examples = map(_Example, predictions, references, parts or [None] * len(references))
        self._examples += [example for example in examples if example.references]

    def get_metric(self, reset: bool = False) -> Dict[str, float]:
        """Scores from 0 to 100 on `reset`, which all ranks must ask for together; else nothing.

        They are pooled, and each named part adds its own, such as "de_bleu".
        """
        if not reset or not self.names:
            return {}
        examples = [example for share in _from_all_ranks(self._examples) for example in share]
        self._examples = []
        by_part = {
            f"{part}_{name}": score
            for part in sorted({example.part for example in examples if example.part})
            for name, score in self._scores([e for e in examples if e.part == part]).items()
        }
        return {**self._scores(examples), **by_part} if examples else {}

    def _scores(self, examples: List[_Example]) -> Dict[str, float]:
        predictions = [example.prediction for example in examples]
        references = [example.references for example in examples]
        scores = {}
        if "bleu" in self.names:
            self._check_script(references)
            scores["bleu"] = self._sacrebleu("bleu", _make_bleu(self.bleu_tokenizer), examples)
        if "chrf" in self.names:
            from sacrebleu.metrics import CHRF

            scores["chrf"] = self._sacrebleu("chrf", CHRF(), examples)
        if "rouge" in self.names:
            scores.update(_rouge_scores(predictions, references, self.rouge_stemming))
            self.signatures["rouge"] = f"stem:{'porter' if self.rouge_stemming else 'no'}|ref:best"
        if "accuracy" in self.names:
            scores["accuracy"] = 100 * fmean(e.prediction.strip() == _truth(e) for e in examples)
        if "macro_f1" in self.names:
            scores["macro_f1"] = _macro_f1(examples)
        if "squad" in self.names:
            scores.update(_squad_scores(predictions, references))
        return scores

    def _sacrebleu(self, name: str, metric: Any, examples: List[_Example]) -> float:
        # It takes one stream per reference. A gap must be None: "" would count as a reference.
        streams = list(zip_longest(*(example.references for example in examples)))
        result = metric.corpus_score([example.prediction for example in examples], streams)
        self.signatures[name] = str(metric.get_signature())
        logger.info(result.format(signature=self.signatures[name]))
        return result.score

    def _check_script(self, references: List[List[str]]) -> None:
        if self._checked_script or self.bleu_tokenizer not in ("13a", "intl", "none"):
            return
        self._checked_script = True
        sample = "".join(texts[0] for texts in references[:1000])
        letters, han, kana, unspaced = (
            len(regex.findall(f"[{characters}]", sample))
            for characters in (r"\p{L}", r"\p{Han}", _KANA, _UNSPACED)
        )
        if 3 * unspaced > letters:
            better = "ja-mecab" if 10 * kana > unspaced else "zh" if 2 * han > unspaced else "char"
            logger.warning(
                f'The references are written without spaces, so BLEU with "{self.bleu_tokenizer}" '
                f'means little. Set the model\'s `bleu_tokenizer` to "{better}".'
            )


class RunningMean:
    """A sum over a count, so that the mean does not depend on how the data was batched."""

    def __init__(self) -> None:
        self._total = self._count = 0.0

    def add(self, total: float, count: float) -> None:
        self._total += float(total)
        self._count += float(count)

    def get(self, reset: bool = False) -> Optional[float]:
        """This rank's mean so far or, on `reset`, that of all ranks; None without any count."""
        shares = [(self._total, self._count)]
        if reset:
            shares = _from_all_ranks(shares[0])
            self._total = self._count = 0.0
        total, count = map(sum, zip(*shares))
        return total / count if count else None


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


def _from_all_ranks(value: T) -> List[T]:
    if not is_distributed():
        return [value]
    values = [value] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def _make_bleu(tokenizer: str) -> Any:
    from sacrebleu.metrics import BLEU

    if tokenizer not in BLEU.TOKENIZERS:
        choices = ", ".join(BLEU.TOKENIZERS)
        raise InputError(f'`bleu_tokenizer` is "{tokenizer}", but sacreBLEU has only: {choices}.')
    try:
        return BLEU(tokenize=tokenizer)
    except (ImportError, RuntimeError, OSError) as error:
        # sacreBLEU's message names the extra to install.
        reason = " ".join(str(error).split())
        raise InputError(
            f'`bleu_tokenizer` "{tokenizer}" cannot be used ("char" needs no extra): {reason}'
        ) from None


def _rouge_scores(
    predictions: List[str], references: List[List[str]], stemming: bool
) -> Dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(ROUGE_TYPES, tokenizer=RougeTokenizer(stemming))
    best = [
        scorer.score_multi(list(map(_sentence_lines, texts)), _sentence_lines(prediction))
        for prediction, texts in zip(predictions, references)
    ]
    return {name: 100 * fmean(scores[name].fmeasure for scores in best) for name in ROUGE_TYPES}


def _sentence_lines(text: str) -> str:
    """rougeLsum takes a line for a sentence, and most T5 vocabularies cannot write a newline."""
    return text if "\n" in text.strip() else _SENTENCE_END.sub("\n", text)


def _truth(example: _Example) -> str:
    """The reference that the prediction equals, or else the first."""
    references = [text.strip() for text in example.references]
    prediction = example.prediction.strip()
    return prediction if prediction in references else references[0]


def _macro_f1(examples: List[_Example]) -> float:
    """The mean F1 of every label that is true or predicted somewhere, as in scikit-learn."""
    pairs = [(example.prediction.strip(), _truth(example)) for example in examples]
    mentions = Counter(label for pair in pairs for label in pair)
    hits = Counter(truth for prediction, truth in pairs if prediction == truth)
    return 100 * fmean(2 * hits[label] / count for label, count in mentions.items())


def _squad_scores(predictions: List[str], references: List[List[str]]) -> Dict[str, float]:
    """SQuAD 1.1's two measures, each against the answer that suits the prediction best."""
    matches, overlaps = [], []
    for prediction, texts in zip(predictions, references):
        words, answers = _answer_words(prediction), list(map(_answer_words, texts))
        matches.append(words in answers)
        overlaps.append(max(_word_f1(words, answer) for answer in answers))
    return {"exact_match": 100 * fmean(matches), "f1": 100 * fmean(overlaps)}


def _answer_words(text: str) -> List[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _word_f1(words: List[str], answer: List[str]) -> float:
    shared = sum((Counter(words) & Counter(answer)).values())
    return 2 * shared / (len(words) + len(answer)) if shared else 0.0
