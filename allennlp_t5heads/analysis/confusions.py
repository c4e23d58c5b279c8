"""Where a classifier fails: each label's precision and recall, and what it is taken for."""

from collections import Counter
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Sequence, Tuple

import numpy

from allennlp_t5heads.metrics import Example
from allennlp_t5heads.metrics.scorer import by_part

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LISTED = 10
_MOST_DRAWN = 100
_LONGEST_NAME = 48


class Confusions:
    """The examples of one part, counted by their labels as the data stores them."""

    def __init__(self, examples: Sequence[Example]) -> None:
        stored: Dict[str, str] = {}
        for label, text in examples[0].about["labels"].items():
            stored.setdefault(text, label)
        pairs = [(stored.get(e.truth, e.truth), stored.get(e.answer, e.answer)) for e in examples]
        self.counts = Counter(pairs)  # by true and predicted label
        self.true, self.predicted = (Counter(side) for side in zip(*pairs))
        seen = self.true + self.predicted
        self.labels = [label for label in dict.fromkeys([*stored.values(), *seen]) if label in seen]

    def rates(self, label: str) -> Tuple[str, ...]:
        """Precision, recall and F1. A share of nothing is a dash."""
        true, predicted = self.true[label], self.predicted[label]
        totals = predicted, true, (predicted + true) / 2
        return tuple(f"{100 * self.counts[label, label] / n:.1f}" if n else "-" for n in totals)

    def table(self) -> str:
        """The worst labels come last, above the commonest mistakes."""
        width = max(map(len, ["true label", *self.labels]))
        row = f"{{:<{width}}}  {{:>9}}  {{:>6}}  {{:>6}}  {{:>8}}".format
        lines = [row("label", "precision", "recall", "F1", "examples")]
        for label in sorted(self.labels, key=lambda label: -float(self.rates(label)[2])):
            lines.append(row(label, *self.rates(label), f"{self.true[label]:,}"))
        mistakes = [(*pair, f"{n:,}") for pair, n in self.counts.most_common() if len({*pair}) > 1]
        if mistakes:
            row = f"{{:<{width}}}  {{:<{width}}}  {{:>8}}".format
            lines += ["", row("true label", "taken for", "examples")]
            lines += [row(*mistake) for mistake in mistakes[:_LISTED]]
        return "\n".join(lines)

    def drawn_labels(self) -> List[str]:
        """Of too many to read, those with the most mistakes."""

        def mistakes(label: str) -> int:
            return self.true[label] + self.predicted[label] - 2 * self.counts[label, label]

        worst = set(sorted(self.labels, key=mistakes, reverse=True)[:_MOST_DRAWN])
        return [label for label in self.labels if label in worst]


def confusions_by_part(examples: Sequence[Example]) -> Dict[Optional[str], Confusions]:
    """For each part that has labels."""
    parts = by_part([example for example in examples if example.about.get("labels")])
    return {part: Confusions(own) for part, own in parts.items()}


def confusion_figure(parts: Dict[Optional[str], Confusions]) -> "Figure":
    """A matrix for each part. Save it with `bbox_inches="tight"`, as the names lie outside."""
    from matplotlib.figure import Figure

    from allennlp_t5heads.analysis.fonts import covering_families

    names = [label for own in parts.values() for label in own.labels] + list(filter(None, parts))
    font = {"family": covering_families("".join(names)), "parse_math": False}
    # In inches. Between two matrices lie the names of the second one's rows.
    sides = [max(2.8, 0.2 * len(own.drawn_labels())) for own in parts.values()]
    gap = 1.8 + 0.08 * min(max(map(len, names)), _LONGEST_NAME)
    figure = Figure(figsize=(sum(sides) + gap * (len(sides) - 1), max(sides)))
    (width, height), left = figure.get_size_inches(), 0.0
    for (part, own), side in zip(parts.items(), sides):
        axes = figure.add_axes((left / width, 1 - side / height, side / width, side / height))
        _draw(axes, part, own, font)
        left += side + gap
    return figure


def _draw(axes: Any, part: Optional[str], confusions: Confusions, font: Dict[str, Any]) -> None:
    labels = confusions.drawn_labels()
    counts = numpy.array([[confusions.counts[true, given] for given in labels] for true in labels])
    shares = counts / numpy.array([[confusions.true[label] or 1] for label in labels])
    is_right = numpy.eye(len(labels), dtype=bool)
    for colours, hidden in ("Blues", ~is_right), ("Oranges", is_right):
        cells = numpy.ma.array(shares, mask=hidden | (counts == 0))
        axes.pcolormesh(cells, cmap=colours, vmin=-0.2, vmax=1.1)  # One example is still seen.
    size = 9 if len(labels) > 8 else 10
    # In points: the longest count must fit its cell.
    cell = 72 * axes.bbox.width / axes.figure.dpi / len(labels)
    digits = min(size, 1.3 * cell / len(str(counts.max())), 0.55 * cell)
    for row, column in zip(*counts.nonzero()):
        look = {"size": digits, "color": "white" if shares[row, column] > 0.55 else "black"}
        axes.text(column + 0.5, row + 0.5, counts[row, column], ha="center", va="center", **look)

    names = [n if len(n) <= _LONGEST_NAME else n[: _LONGEST_NAME - 1] + "…" for n in labels]
    middles, edges = numpy.arange(len(labels)) + 0.5, range(1, len(labels))
    fit_across = 0.6 * size * max(map(len, names)) < cell
    axes.set_xticks(middles, names, size=size, rotation=0 if fit_across else 90, **font)
    axes.set_yticks(middles, names, size=size, **font)
    axes.hlines(edges, 0, len(labels), color="0.9", linewidth=0.5)
    axes.vlines(edges, 0, len(labels), color="0.9", linewidth=0.5)
    axes.set(xlim=(0, len(labels)), ylim=(len(labels), 0), xlabel="predicted", ylabel="true")
    axes.tick_params(length=0)
    precisions, recalls, _ = zip(*map(confusions.rates, labels))
    top, right = axes.secondary_xaxis("top"), axes.secondary_yaxis("right")
    top.set_xticks(middles, precisions, size=size, rotation=0 if cell > 3.2 * size else 90)
    right.set_yticks(middles, recalls, size=size)
    top.set_xlabel("precision")
    right.set_ylabel("recall")
    some = f"the {len(labels)} most confused labels" if labels != confusions.labels else None
    axes.set_title(": ".join(filter(None, [part, some])), **font)
