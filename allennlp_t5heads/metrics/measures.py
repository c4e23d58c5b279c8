"""Each score, as a row of statistics for each example and a formula over any choice of rows.

So one pass over the texts serves the whole corpus, each part, and every sample of a bootstrap.
"""

import json
import logging
import math
from collections import Counter
from itertools import zip_longest
from statistics import fmean
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

import numpy

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.metrics import words

logger = logging.getLogger(__name__)

_ROUGE_TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
ON_NUMBERS = ("pearson", "spearman")
_LARGEST_EXPONENT = 700  # that a float64 can take


class Example(NamedTuple):
    """A row of data, and what a model made of it."""

    source: str
    references: List[str]
    prediction: str = ""
    log_prob: float = 0.0  # of the first reference
    tokens: int = 1  # of the first reference, with its end token
    part: Optional[str] = None
    about: Dict[str, Any] = {}  # the row's metadata from the reader

    @property
    def answer(self) -> str:
        return self.prediction.strip()

    @property
    def truth(self) -> str:
        """The reference that the prediction equals, or else the first."""
        references = [text.strip() for text in self.references]
        return self.answer if self.answer in references else references[0]


class Settings(NamedTuple):
    bleu_tokenizer: Optional[str] = None  # None follows the references' script
    rouge_stemming: bool = False


class Statistics(NamedTuple):
    rows: numpy.ndarray  # [examples, ...]
    formula: Callable[[numpy.ndarray], float]
    signature: str = ""  # the settings to quote with the score


Measured = Dict[str, Statistics]  # by the name that is reported


def perplexity_of(surprisal: float) -> float:
    return math.exp(min(surprisal, _LARGEST_EXPONENT))


def perplexity(examples: Sequence[Example], settings: Settings) -> Measured:
    def formula(rows: numpy.ndarray) -> float:
        return perplexity_of(-rows[:, 0].sum() / rows[:, 1].sum())

    rows = numpy.array([(example.log_prob, example.tokens) for example in examples])
    return {"perplexity": Statistics(rows, formula)}


def bleu(examples: Sequence[Example], settings: Settings) -> Measured:
    name = settings.bleu_tokenizer or words.bleu_tokenizer_for([e.references[0] for e in examples])
    return {"bleu": _sacrebleu(make_bleu(name), examples)}


def make_bleu(tokenizer: str) -> Any:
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


def chrf(examples: Sequence[Example], settings: Settings) -> Measured:
    from sacrebleu.metrics import CHRF

    return {"chrf": _sacrebleu(CHRF(), examples)}


def _sacrebleu(metric: Any, examples: Sequence[Example]) -> Statistics:
    # It takes one stream per reference. A gap must be None: "" would count as a reference.
    streams = list(zip_longest(*(example.references for example in examples)))
    counts = metric._extract_corpus_statistics([e.prediction for e in examples], streams)
    return Statistics(
        numpy.array(counts),
        lambda rows: metric._compute_score_from_stats(rows.sum(0).tolist()).score,
        str(metric.get_signature()),
    )


def rouge(examples: Sequence[Example], settings: Settings) -> Measured:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(_ROUGE_TYPES, tokenizer=words.RougeTokenizer(settings.rouge_stemming))
    texts = ([words.sentence_lines(t) for t in (e.prediction, *e.references)] for e in examples)
    best = [scorer.score_multi(references, prediction) for prediction, *references in texts]
    signature = f"stem:{'porter' if settings.rouge_stemming else 'no'}|ref:best"
    return {name: _mean([row[name].fmeasure for row in best], signature) for name in _ROUGE_TYPES}


def accuracy(examples: Sequence[Example], settings: Settings) -> Measured:
    return {"accuracy": _mean([example.answer == example.truth for example in examples])}


def macro_f1(examples: Sequence[Example], settings: Settings) -> Measured:
    """The mean F1 of every label that is true or predicted somewhere, as in scikit-learn."""

    def formula(rows: numpy.ndarray) -> float:
        hits = Counter(rows[rows[:, 0] == rows[:, 1], 0].tolist())
        mentions = Counter(rows.ravel().tolist())
        return 100 * fmean(2 * hits[label] / count for label, count in mentions.items())

    rows = numpy.array([(example.answer, example.truth) for example in examples], object)
    return {"macro_f1": Statistics(rows, formula)}


def squad(examples: Sequence[Example], settings: Settings) -> Measured:
    """Exact match and F1, each against the answer that suits the prediction best."""
    matches, overlaps = [], []
    for example in examples:
        given, *answers = words.answer_words([example.prediction, *example.references])
        matches.append(given in answers)
        # "No answer" is right or wrong, whichever words it shares with an answer.
        is_open = example.about.get("no_answer") not in (example.answer, example.truth)
        shares = [_word_f1(given, answer) for answer in answers if is_open]
        overlaps.append(max([matches[-1], *shares]))
    return {"exact_match": _mean(matches), "f1": _mean(overlaps)}


def _word_f1(given: List[str], answer: List[str]) -> float:
    shared = sum((Counter(given) & Counter(answer)).values())
    return 2 * shared / (len(given) + len(answer)) if shared else 0.0


def pearson(examples: Sequence[Example], settings: Settings) -> Measured:
    return _on_numbers("pearson", examples, _correlation)


def spearman(examples: Sequence[Example], settings: Settings) -> Measured:
    from scipy.stats import rankdata

    return _on_numbers("spearman", examples, lambda rows: _correlation(rankdata(rows, axis=0)))


def _on_numbers(name: str, examples: Sequence[Example], formula: Callable) -> Measured:
    """A row's several ratings count as their mean. A part without numbers has no such score."""
    truths = numpy.array([fmean(map(_number, example.references)) for example in examples])
    if numpy.isnan(truths).all():
        return {}
    if numpy.isnan(truths).any():
        example = examples[int(numpy.isnan(truths).argmax())]
        place = "{path}, line {line}: ".format(**example.about) if "line" in example.about else ""
        raise InputError(
            f"{place}`{name}` needs numbers, but a target is {example.references!r}. Mend that "
            "row, or choose other `metrics`."
        )
    given = numpy.array([_number(example.prediction) for example in examples])
    if numpy.isnan(given).any():
        logger.warning(
            f"{name}: {numpy.isnan(given).sum():,} of {len(given):,} outputs are not numbers. Each "
            "counts as the targets' mean, which earns nothing."
        )
    given[numpy.isnan(given)] = truths.mean()
    return {name: Statistics(numpy.stack([given, truths], 1), formula)}


def _number(text: str) -> float:
    """NaN for anything else. The bound keeps squares finite."""
    try:
        return float(text) if abs(float(text)) < 1e100 else math.nan
    except ValueError:
        return math.nan


def _correlation(rows: numpy.ndarray) -> float:
    """0 if either side is constant, where NaN would stop a run from finding its best epoch."""
    return 100 * numpy.corrcoef(rows.T)[0, 1] if numpy.ptp(rows, axis=0).all() else 0.0


def valid_json(examples: Sequence[Example], settings: Settings) -> Measured:
    return {"valid_json": _mean([_is_json(example.prediction) for example in examples])}


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity, which JSON lacks.
    except (ValueError, RecursionError):
        return False
    return True


def _mean(values: Sequence[float], signature: str = "") -> Statistics:
    return Statistics(numpy.array(values, float), lambda rows: 100 * rows.mean(), signature)


# By their names in the model's `metrics`.
MEASURES = {
    measure.__name__: measure
    for measure in (bleu, chrf, rouge, accuracy, macro_f1, squad, pearson, spearman, valid_json)
}
