"""Collects examples over batches and processes, and scores them pooled and by part."""

import logging
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Sequence, TypeVar

import numpy
import torch.distributed
from allennlp.common.util import is_distributed

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.metrics import measures
from allennlp_t5heads.metrics.measures import MEASURES, Example, Settings, Statistics

logger = logging.getLogger(__package__)

T = TypeVar("T")
Draw = Mapping[Optional[str], numpy.ndarray]  # for each part, positions among its examples


class Score(NamedTuple):
    """One reported score, as the statistics of each part that it covers."""

    parts: Dict[Optional[str], Statistics]

    def rows(self, draw: Optional[Draw] = None) -> numpy.ndarray:
        chosen = [own.rows[draw[part]] if draw else own.rows for part, own in self.parts.items()]
        return numpy.concatenate(chosen) if len(chosen) > 1 else chosen[0]

    def value(self, draw: Optional[Draw] = None) -> float:
        return float(next(iter(self.parts.values())).formula(self.rows(draw)))

    @property
    def signature(self) -> str:
        """With a setting that the parts differ in written as in "tok:13a+zh"."""
        fields: Dict[str, Dict[str, None]] = {}
        for own in self.parts.values():
            for key, _, setting in (field.partition(":") for field in own.signature.split("|")):
                fields.setdefault(key, {})[setting] = None
        return "|".join(f"{key}:{'+'.join(found)}" for key, found in fields.items() if key)


class Scorer:
    """A model's `metrics`. All but perplexity, which is always reported, need predictions."""

    def __init__(
        self,
        names: Sequence[str],
        bleu_tokenizer: Optional[str] = None,
        rouge_stemming: bool = False,
    ) -> None:
        if isinstance(names, str) or not all(name in list(MEASURES) for name in names):
            raise InputError(
                f"`metrics` is {names!r}: give a list drawn from {', '.join(MEASURES)}. Perplexity "
                "is always reported, and 'squad' reports exact_match and f1."
            )
        self.names, self.settings = list(names), Settings(bleu_tokenizer, rouge_stemming)
        self.needs_predictions = bool(names)
        self.examples: List[Example] = []  # since the last reset
        self.scored: List[Example] = []  # behind the latest scores
        self.signatures: Dict[str, str] = {}  # of the latest scores

    def check(self) -> None:
        """Fail now, rather than after an epoch or a test set, if a tokenizer cannot be used."""
        if "bleu" in self.names and self.settings.bleu_tokenizer is not None:
            measures.make_bleu(self.settings.bleu_tokenizer)

    def check_targets(self, loader: Any) -> None:
        """Refuse now, before any search, targets that a score cannot read."""
        names = [name for name in self.names if name in measures.ON_NUMBERS]
        instances = loader.iter_instances() if names else ()
        rows = (instance.fields.get("metadata", {}) for instance in instances)
        examples = [
            Example("", row["references"], "0", part=row.get("part"), about=dict(row))
            for row in rows
            if row.get("references")
        ]
        Scorer(names).measure(examples)

    def add(self, examples: Sequence[Example]) -> None:
        self.examples += [example for example in examples if example.references]

    def get_metric(self, reset: bool = False) -> Dict[str, float]:
        """The scores on `reset`, which all ranks must ask for together; else nothing."""
        if not reset:
            return {}
        self.scored = [example for share in _from_all_ranks(self.examples) for example in share]
        self.examples = []
        scores = self.measure(self.scored)
        self.signatures = {name: score.signature for name, score in scores.items()}
        for name in filter(self.signatures.get, scores):
            logger.info("%s|%s", name, self.signatures[name])
        return {name: score.value() for name, score in scores.items()}

    def measure(self, examples: Sequence[Example]) -> Dict[str, Score]:
        """Each score of all examples, and then of each named part, such as "de_bleu"."""
        parts = by_part(examples)
        pooled: Dict[str, Score] = {}
        for measure in [measures.perplexity, *map(MEASURES.__getitem__, self.names)]:
            found = {part: measure(own, self.settings) for part, own in parts.items()}
            if found and not any(found.values()):
                raise InputError(
                    f"`{measure.__name__}` needs numbers, but the targets are texts such as "
                    f"{examples[0].references[0][:60]!r}. Choose other `metrics`."
                )
            for part, measured in found.items():
                for name, statistics in measured.items():
                    pooled.setdefault(name, Score({})).parts[part] = statistics
        scores = dict(pooled)
        for part in filter(None, parts):
            for name, score in pooled.items():
                if part in score.parts:
                    scores[f"{part}_{name}"] = Score({part: score.parts[part]})
        return scores


def by_part(examples: Sequence[Example]) -> Dict[Optional[str], List[Example]]:
    names = sorted({example.part for example in examples}, key=lambda name: name or "")
    return {name: [example for example in examples if example.part == name] for name in names}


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


def _from_all_ranks(value: T) -> List[T]:
    if not is_distributed():
        return [value]
    values = [value] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
