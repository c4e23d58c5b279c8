"""Corpus scores from sacreBLEU and rouge-score, and running means, over all processes."""

import logging
import unicodedata
from itertools import zip_longest
from statistics import fmean
from typing import Any, Dict, List, Optional, Sequence, Tuple, TypeVar

import regex
import torch.distributed
from allennlp.common.util import is_distributed

from allennlp_t5heads.errors import InputError

logger = logging.getLogger(__name__)

METRIC_NAMES = ("bleu", "chrf", "rouge")
ROUGE_TYPES = ("rouge1", "rouge2", "rougeL")

_KANA = r"\p{Hiragana}\p{Katakana}"
_UNSPACED = rf"\p{{Han}}{_KANA}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}\p{{Tibetan}}"
_UNSPACED_LETTER = rf"[[\p{{L}}\p{{Nl}}]&&[{_UNSPACED}]]"
_SPACED_LETTER = rf"[[\p{{L}}\p{{Nd}}]--{_UNSPACED_LETTER}]"
_MARKS = r"[[\p{Mn}\p{Mc}]--\p{Variation_Selector}]*"  # accents and vowel signs, but not emoji's
_ROUGE_TOKEN = regex.compile(f"(?V1){_UNSPACED_LETTER}{_MARKS}|(?:{_SPACED_LETTER}{_MARKS})+")

T = TypeVar("T")


class TextMetrics:
    """Collects decoded predictions with their references, and scores them as one corpus."""

    def __init__(self, names: Sequence[str], bleu_tokenizer: str = "13a") -> None:
        if isinstance(names, str) or not set(names) <= set(METRIC_NAMES):
            raise InputError(f"`metrics` is {names!r}: give a list drawn from {METRIC_NAMES}.")
        self.names = list(names)
        self.bleu_tokenizer = bleu_tokenizer
        self._examples: List[Tuple[str, List[str]]] = []
        self._checked_script = False
        if "bleu" in names and bleu_tokenizer != "13a":
            _make_bleu(bleu_tokenizer)  # fail now, rather than after the first epoch

    def __call__(self, predictions: List[str], references: List[List[str]]) -> None:
        if len(predictions) != len(references):
            raise ValueError(f"{len(predictions)} predictions for {len(references)} references")
        self._examples.extend(example for example in zip(predictions, references) if example[1])

    def get_metric(self, reset: bool = False) -> Dict[str, float]:
        """Scores from 0 to 100 on `reset`, which all ranks must ask for together; else nothing."""
        if not reset or not self.names:
            return {}
        examples = [example for share in _from_all_ranks(self._examples) for example in share]
        self._examples = []
        if not examples:
            return {}
        predictions = [prediction for prediction, _ in examples]
        references = [texts for _, texts in examples]
        scores = {}
        if "bleu" in self.names:
            self._check_script(references)
            scores["bleu"] = _corpus_score(_make_bleu(self.bleu_tokenizer), predictions, references)
        if "chrf" in self.names:
            from sacrebleu.metrics import CHRF

            scores["chrf"] = _corpus_score(CHRF(), predictions, references)
        if "rouge" in self.names:
            scores.update(_rouge_scores(predictions, references))
        return scores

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

    def tokenize(self, text: str) -> List[str]:
        return _ROUGE_TOKEN.findall(unicodedata.normalize("NFC", text.lower()))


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


def _corpus_score(metric: Any, predictions: List[str], references: List[List[str]]) -> float:
    # sacreBLEU takes one stream per reference. A gap must be None: "" would count as a reference.
    result = metric.corpus_score(predictions, list(zip_longest(*references)))
    logger.info(result.format(signature=str(metric.get_signature())))
    return result.score


def _rouge_scores(predictions: List[str], references: List[List[str]]) -> Dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(ROUGE_TYPES, tokenizer=RougeTokenizer())
    best = list(map(scorer.score_multi, references, predictions))
    return {name: 100 * fmean(scores[name].fmeasure for scores in best) for name in ROUGE_TYPES}
