"""What goes into a search, what it keeps on the way, and what comes out."""

import math
from itertools import compress, islice
from typing import Any, Generator, Hashable, List, NamedTuple, Optional, Sequence, Tuple

import numpy
import torch

from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.rules import Rules
from allennlp_t5heads.engine.rows import Columns, Offer, Path, Row, is_set
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.tokenization import TextTokenizer

_SPARE_TOKENS = 15  # among which a grammar will mostly find those that it allows
_EXACT_LEADERS = 32  # of a whole row, as a penalty or a draw may prefer any of them


class Request(NamedTuple):
    """A source, and the options of its own search."""

    source: Sequence[int]  # empty for a blank text, which gets an empty output
    options: SearchOptions = SearchOptions()
    target: Optional[Sequence[int]] = None  # scores this output, in place of a search
    ranks_all: bool = False  # gives every one of the options' choices, the likeliest first
    keep_sentinels: bool = False  # in the outputs' texts
    stops_at_end: bool = True  # False: the end token is one like any other
    place: str = ""  # of its text, for an error


class Output(NamedTuple):
    text: str
    tokens: List[int]  # with the end token, unless the output was cut short
    score: float  # what ranks outputs
    log_prob: Optional[float]  # under the model alone; a user's own search gives none
    truncated: bool
    token_log_probs: Optional[List[float]] = None  # one for each of `tokens`
    source_truncated: bool = False
    problems: Sequence[str] = ()  # "unknown_token", "repeating"


class Hypothesis(NamedTuple):
    """An output so far. Its newest token has not run yet, so `path` does not hold it."""

    total: float = 0.0  # what ranks beams: the log-probability, after any penalty
    tokens: Tuple[int, ...] = ()
    log_probs: Tuple[float, ...] = ()
    path: Path = ()

    def then(
        self, row: Row, offer: Offer, place: int, gain: Optional[float] = None
    ) -> "Hypothesis":
        """With the token at `place` in the offer, which in a whole row is its id."""
        if offer.logits is None:
            token, log_prob = offer.tokens[place], offer.log_probs[place]
        else:
            token, log_prob = place, float(offer.logits[place]) - offer.normaliser
        total = self.total + (log_prob if gain is None else gain)
        return Hypothesis(total, (*self.tokens, token), (*self.log_probs, log_prob), row.path)


# A search yields the rows of each step, is sent their offers, and returns its outputs.
Search = Generator[List[Row], List[Offer], List[Output]]


class Job:
    """A request in the scheduler. When it has finished, it has `outputs` or an `error`."""

    # The scheduler sets these.
    search: Search
    slots = 1
    room = 0  # the most tokens that its cache holds
    client: Hashable = None
    cache: Any = None  # from when its source is encoded
    next_rows: Sequence[Row] = ()

    def __init__(
        self, request: Request, geometry: Geometry, tokenizer: Optional[TextTokenizer]
    ) -> None:
        self.request, self.source, self.options = request, request.source, request.options
        self.start = geometry.decoder_start_token_id
        self.end = geometry.eos_token_id if request.stops_at_end else -1
        has_own_end = self.options.choices or self.options.has_grammar
        self._ends = set(() if has_own_end else self.options.end_ids) or {self.end}
        self.limit = self.options.max_steps
        if self.options.extra_steps is not None:
            self.limit = min(self.limit, len(request.source) + self.options.extra_steps)
        self.rules = Rules(self.options, geometry, tokenizer, self.limit)
        # Whether the model has so far kept to the grammar by itself. A sample needs the mask.
        self._trusts_model = self.rules.cursor is not None and not self.options.samples
        self.columns = Columns()
        self.spare_rows: Optional[int] = None  # that cost its next step little; None: no guesses
        self.written = Hypothesis()  # so far, by a search with a single hypothesis
        self.outputs: List[Output] = []  # best first
        self.error: Optional[Exception] = None

    def has_ended(self, hypothesis: Hypothesis) -> bool:
        return bool(hypothesis.tokens) and hypothesis.tokens[-1] in self._ends

    def rows(self, live: Sequence[Hypothesis], best: int, whole: bool) -> List[Row]:
        """The next row of each hypothesis. The columns of all others are free again."""
        self.columns.reserve(len(live), (each.path for each in live))
        return [self.row(each.tokens, each.path, best, whole) for each in live]

    def row(self, tokens: Sequence[int], past: Path, best: int, whole: bool = False) -> Row:
        """The row of the last of `tokens`, in a reserved column."""
        token, path = tokens[-1] if tokens else self.start, self.columns.extend(past)
        if whole or not self._trusts_model:
            best = _EXACT_LEADERS if whole else best
            return Row(token, path, best, self.rules.allowed(tokens), whole=whole)
        # A grammar's mask can cost half a step, so `offers` first tries the likeliest without it.
        return Row(
            token, path, best + _SPARE_TOKENS, self.rules.allowed(tokens, with_grammar=False)
        )

    def allows(self, row: Row, tokens: Sequence[int], token: int) -> bool:
        """Whether `token` may follow the row of `tokens`."""
        cursor = self.rules.cursor if self._trusts_model else None
        is_open = row.allowed is None or is_set(row.allowed, token)
        return is_open and (cursor is None or all(cursor.accepted(tokens, [token])))

    def offers(
        self, rows: List[Row], written: Sequence[Sequence[int]], count: int
    ) -> Generator[List[Row], List[Offer], List[Offer]]:
        """Run the rows of `written`, and again with masks if the grammar leaves too few tokens."""
        offers = yield rows
        if not self._trusts_model or self.rules.cursor is None or rows[0].whole:
            return offers
        kept = []
        for tokens, offer in zip(written, offers):
            accepted = self.rules.cursor.accepted(tokens, offer.tokens)
            places = list(islice(compress(range(len(offer.tokens)), accepted), count))
            if len(places) < count:
                self._trusts_model = False
                masks = map(self.rules.allowed, written)
                return (
                    yield [row._replace(best=count, allowed=mask) for row, mask in zip(rows, masks)]
                )
            ids, log_probs = [offer.tokens[n] for n in places], [offer.log_probs[n] for n in places]
            kept.append(offer._replace(tokens=ids, log_probs=log_probs))
        return kept

    def gains(self, hypothesis: Hypothesis, row: Row, offer: Offer) -> numpy.ndarray:
        """What each place in the offer would add to the hypothesis's total."""
        if offer.logits is None:
            return numpy.array(offer.log_probs, numpy.float32)
        return self.rules.masked(self.penalised(hypothesis, offer), row.allowed)

    def penalised(self, hypothesis: Hypothesis, offer: Offer) -> numpy.ndarray:
        """A whole row's log-probabilities [vocabulary], after the repetition penalty."""
        assert offer.logits is not None
        penalty, is_single = self.options.repetition_penalty, self.options.beam_size == 1
        if penalty == 1:
            return offer.logits - offer.normaliser
        # As in transformers, a beam's log-probabilities are penalised, and otherwise logits.
        scores = offer.logits - (0 if is_single else offer.normaliser)
        used = [self.start, *hypothesis.tokens]
        scores[used] = numpy.where(scores[used] < 0, scores[used] * penalty, scores[used] / penalty)
        if is_single:
            scores -= scores.max()
            scores -= numpy.log(numpy.exp(scores).sum())
        return scores

    def check(self, offers: Sequence[Offer]) -> None:
        if not all(math.isfinite(offer.normaliser) for offer in offers):
            raise InputError(
                "The model's scores are not finite numbers, so its weights are damaged or its "
                "activations overflowed. Use an earlier checkpoint, or precision float32."
            )

    def ranked(self, found: Sequence[Hypothesis]) -> List[Output]:
        """The best `n_best` of a search's last hypotheses, as outputs without their texts."""
        if not found:
            raise InputError(f"No output is allowed by {self.rules.names()}. Loosen one.")
        outputs = map(self.output, found, self._final_scores(found))
        needs_end = self.options.has_grammar  # What is cut short does not conform.
        best = sorted(outputs, key=lambda output: (needs_end and output.truncated, -output.score))
        return best[: self.options.n_best]

    def output(self, found: Hypothesis, score: float, text: str = "") -> Output:
        log_probs, is_cut = list(found.log_probs), not self.has_ended(found)
        return Output(text, list(found.tokens), score, math.fsum(log_probs), is_cut, log_probs)

    def _final_scores(self, found: Sequence[Hypothesis]) -> List[float]:
        penalty, scorer = self.options.length_penalty, self.options.scorer
        if penalty is not None or scorer is None:
            exponent = 1.0 if penalty is None else penalty
            return [each.total / len(each.tokens) ** exponent for each in found]
        steps = max(len(each.tokens) for each in found)
        padded: Any = [each.tokens + (self.end,) * (steps - len(each.tokens)) for each in found]
        totals = torch.tensor([[each.total for each in found]])
        return scorer.score(torch.tensor([padded]), totals, self.end)[0].tolist()
