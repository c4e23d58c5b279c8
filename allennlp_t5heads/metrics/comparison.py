"""Two models' scores on the same examples, with a paired bootstrap of their differences."""

from typing import Dict, List, NamedTuple, Optional, Sequence

import numpy

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.metrics.measures import Example
from allennlp_t5heads.metrics.scorer import Score, Scorer, by_part

SAMPLES = 1000
SEED = 12345  # With these two, the samples are those of `sacrebleu --paired-bs`.
_TAIL = 40  # One sample in 40 lies beyond each end of a 95% interval.


class Difference(NamedTuple):
    first: float
    second: float
    low: float  # with `high`, the 95% interval of second less first
    high: float
    p: float  # two-sided


class Comparison(NamedTuple):
    scores: Dict[str, Difference]
    examples: int
    agreement: Optional[float]  # the percentage of equal answers; None without predictions
    same_tokens: bool  # else both perplexities are for each of the first model's tokens

    def table(self, measured: Optional[Dict[str, List[float]]] = None) -> str:
        """`measured` holds other figures of both models, which are shown with their ratio."""
        rows = [("", "first", "second", "difference", "95% interval", "p", "better")]
        for name, (first, second) in (measured or {}).items():
            rows.append((name, _shown(first), _shown(second), f"×{second / first:.2f}", "", "", ""))
        for name, (first, second, low, high, p) in self.scores.items():
            gains = (second > first) != name.endswith("perplexity")
            better = "unclear" if p >= 0.05 else "second" if gains else "first"
            numbers = _shown(first), _shown(second), _shown(second - first, "+")
            interval = f"{_shown(low, '+')} to {_shown(high, '+')}"
            rows.append((name, *numbers, interval, f"{p:.3f}", better))
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in rows
        ]
        lines += ["", f"Examples: {self.examples:,}."]
        if self.agreement is not None:
            lines[-1] += f" The two give the same answer to {self.agreement:.1f}%."
        if not self.same_tokens:
            lines.append("Their tokens differ, so both perplexities are per token of the first.")
        return "\n".join(lines)


def _shown(score: float, sign: str = "") -> str:
    return f"{score:{sign}.2f}" if abs(score) < 1e5 else f"{score:{sign}.1e}"


def compare(
    first: Sequence[Example],
    second: Sequence[Example],
    scorer: Scorer,
    samples: int = SAMPLES,
    seed: int = SEED,
) -> Comparison:
    """Both lists hold the same rows in the same order. Each part is resampled by itself."""
    if not first or [e.part for e in first] != [e.part for e in second]:
        raise InputError(
            f"The first model reads {len(first):,} examples and the second {len(second):,}, so "
            "they cannot be paired. Compare models whose readers take the same rows."
        )
    pairs = list(zip(first, second))
    for one, other in pairs:
        # Labels may have other texts, and AllenNLP's readers keep only tokens.
        as_written = all("line" in e.about and not e.about.get("labels") for e in (one, other))
        if as_written and one.references != other.references:
            raise InputError(
                f"For line {one.about['line']} the first model reads the target "
                f"{one.references[0][:60]!r}, and the second {other.references[0][:60]!r}. Give "
                """both the same, as with -o '{"dataset_reader.target_field": "NAME"}'."""
            )
    # A tokenizer with shorter pieces would otherwise win on perplexity by that alone.
    second = [other._replace(tokens=one.tokens) for one, other in pairs]
    ones, others = scorer.measure(first), scorer.measure(second)

    sizes = {part: len(own) for part, own in by_part(first).items()}
    generator = numpy.random.default_rng(seed)
    gains: Dict[str, List[float]] = {name: [] for name in ones if name in others}
    for _ in range(samples):
        draw = {part: generator.choice(size, size) for part, size in sizes.items()}
        for name, drawn in gains.items():
            drawn.append(others[name].value(draw) - ones[name].value(draw))
    answers = [[e.about.get("predicted_label") or e.answer for e in pair] for pair in pairs]
    agreement = 100 * sum(one == other for one, other in answers) / len(pairs)
    return Comparison(
        {name: _difference(ones[name], others[name], sorted(gains[name])) for name in gains},
        len(pairs),
        agreement if scorer.needs_predictions else None,
        all(one.tokens == other.tokens for one, other in pairs),
    )


def _difference(first: Score, second: Score, gains: List[float]) -> Difference:
    tail = len(gains) // _TAIL
    against = min(sum(gain <= 0 for gain in gains), sum(gain >= 0 for gain in gains))
    # A bootstrap is too sure of a few examples. If k differ, luck alone gives them all to one
    # model in 2 cases of 2**k.
    unequal = first.rows() != second.rows()
    differing = int(unequal.reshape(len(unequal), -1).any(1).sum())
    p = max(2 * (against + 1) / (len(gains) + 1), 2 * 0.5**differing)
    return Difference(first.value(), second.value(), gains[tail], gains[-1 - tail], min(p, 1.0))
