import math
import random

import numpy
import pytest
from sacrebleu import significance
from sacrebleu.metrics import BLEU, CHRF
from scipy.stats import binom, spearmanr
from sklearn.metrics import f1_score

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.metrics import Example, Scorer
from allennlp_t5heads.metrics.comparison import SEED, compare
from allennlp_t5heads.metrics.measures import MEASURES


def examples(predictions, references, **keys):
    return [Example("", [truth], text, **keys) for text, truth in zip(predictions, references)]


def marks(right, wrong, **keys):
    return examples("y" * right + "n" * wrong, "y" * (right + wrong), **keys)


@pytest.mark.parametrize("name, metric", [("bleu", BLEU), ("chrf", CHRF)])
def test_the_bootstrap_is_sacrebleus_sample_for_sample(name, metric, monkeypatch):
    monkeypatch.delenv("SACREBLEU_SEED", raising=False)
    draw, words = random.Random(0), "the a cat dog sat ran on off mat road".split()
    truths = [draw.choices(words, k=draw.randint(4, 12)) for _ in range(80)]
    references, *systems = (
        [" ".join(draw.choice(words) if draw.random() < noise else w for w in t) for t in truths]
        for noise in (0, 0.3, 0.22)
    )
    found = compare(*(examples(texts, references) for texts in systems), Scorer([name]))
    found = found.scores[name]

    theirs = metric(references=[references])
    counts = [theirs._extract_corpus_statistics(texts, None) for texts in systems]
    one, other = (significance._bootstrap_resample(rows, theirs)[1] for rows in counts)
    gains = sorted(b.score - a.score for a, b in zip(one, other))
    assert (found.low, found.high) == pytest.approx((gains[25], gains[-26]), abs=1e-3)  # float32

    test = significance.PairedTest(list(zip("ab", systems)), {name: theirs}, None, "bs")
    first, second = list(test()[1].values())[-1]
    assert (found.first, found.second) == (first.score, second.score)
    assert found.p == 2 * (1 + sum(gain <= 0 for gain in gains)) / 1001
    # Its own p counts the other tail alone, which for a clear gain holds about as many.
    assert 0.004 < found.p < 0.1 and found.p / 2 == pytest.approx(second.p_value, abs=0.02)


def test_accuracy_has_the_binomial_interval():
    found = compare(marks(10, 10), marks(16, 4), Scorer(["accuracy"]), samples=4000)
    low, high = 5 * binom.ppf([0.025, 0.975], 20, 0.3)  # 6 of 20 rows are gains, and none a loss.
    assert found.scores["accuracy"][:4] == pytest.approx((50, 80, low, high))
    assert (found.examples, found.agreement) == (20, 70)


def test_p_is_no_smaller_than_a_sign_test_allows():
    found = compare(marks(0, 3), marks(3, 0), Scorer(["accuracy"]))
    assert found.scores["accuracy"] == (0, 100, 100, 100, 0.25)


def test_ranks_and_labels_are_counted_anew_in_each_sample():
    truths, *systems = numpy.random.default_rng(0).integers(6, size=(3, 12))
    both = [examples(map(str, given), map(str, truths)) for given in systems]
    found = compare(*both, Scorer(["spearman", "macro_f1"]), samples=40).scores
    draws = numpy.random.default_rng(SEED).choice(12, (40, 12))
    for name, formula in {
        "spearman": lambda given, truth: spearmanr(given, truth)[0],
        "macro_f1": lambda given, truth: f1_score(truth, given, average="macro"),
    }.items():
        one, other = ([formula(given[rows], truths[rows]) for rows in draws] for given in systems)
        gains = sorted(100 * numpy.subtract(other, one))
        assert (found[name].low, found[name].high) == pytest.approx((gains[1], gains[-2]))


def test_a_model_does_not_differ_from_itself_in_any_score():
    same = examples("1231", "1221", part="a") + examples("45", "54", part="b")
    scores = compare(same, same, Scorer(list(MEASURES)), samples=20).scores
    assert len(scores) == 3 * 14 and {"perplexity", "a_rougeL", "b_pearson"} <= scores.keys()
    assert {(d.second - d.first, d.low, d.high, d.p) for d in scores.values()} == {(0, 0, 0, 1)}


def test_each_part_keeps_its_size_in_every_sample():
    first = marks(9, 0, part="big") + marks(0, 1, part="small")
    second = marks(9, 0, part="big") + marks(1, 0, part="small")
    scores = compare(first, second, Scorer(["accuracy"]), samples=50).scores
    assert scores["accuracy"][:4] == pytest.approx((90, 100, 10, 10))
    assert scores["small_accuracy"][:4] == (0, 100, 100, 100)


def test_perplexities_share_the_first_models_token_count():
    first, second = marks(20, 0, log_prob=-4, tokens=2), marks(20, 0, log_prob=-6, tokens=12)
    found, gain = compare(first, second, Scorer([])), math.e**3 - math.e**2
    expected = (math.e**2, math.e**3, gain, gain, 2 / 1001)
    assert found.scores["perplexity"] == pytest.approx(expected) and not found.same_tokens


def test_the_seed_decides_the_samples():
    both = [examples(random.Random(seed).sample("0123456789", 9), "123456789") for seed in (0, 1)]
    one, again, other = (compare(*both, Scorer(["pearson"]), 50, seed) for seed in (1, 1, 2))
    assert one == again != other


def test_rows_that_do_not_pair_are_refused():
    with pytest.raises(InputError, match="reads 2 examples and the second 3"):
        compare(marks(2, 0), marks(3, 0), Scorer([]))
    german, french = (examples("x", [target], about={"line": 4}) for target in ("Ja", "Oui"))
    with pytest.raises(InputError, match="line 4.*'Ja'.*'Oui'"):
        compare(german, french, Scorer([]))
