"""Bans, choices, prefixes and labels, against brute force."""

import itertools
from collections import Counter

import pytest
import torch

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.decoding import choices
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import Tokens
from support.scoring import score_ids
from support.searches import best_tokens, next_log_probs
from support.texts import SENTENCES

TEXTS = SENTENCES[:6]
CHOICES = ["Das Haus", "Das Haus ist klein.", "Das Wasser", "Ein Hund", "Vielen  Dank!"]
SEARCHES = [{"beam_size": 1}, {"beam_size": 3}, {"temperature": 1.5, "seed": 0}]


def greedy_without(predictor, text, banned, steps):
    """At each step, the likeliest token after which the decoded text holds no banned phrase."""
    source, tokens = Tokens.padded(predictor.reader.encode_sources([text]), "cpu"), []
    while len(tokens) < steps and 1 not in tokens:
        log_probs = next_log_probs(predictor, *source, torch.tensor([[0, *tokens]]))[0]
        for token in log_probs.argsort(descending=True).tolist():
            (written,) = predictor.model.texts([[*tokens, token]])
            if not any(phrase in written for phrase in banned):
                tokens.append(token)
                break
    return tokens


@pytest.mark.parametrize("family", ["t5_v1_1", "byt5"])
def test_a_ban_holds_however_its_text_is_split(make_checkpoint, family, each_runner):
    predictor = T5HeadsPredictor.load(make_checkpoint(family))
    free = [text.replace("\ufffd", " ").strip() for text in predictor.generate(TEXTS, 1, 12)]
    # Cuts that ignore the tokens' edges, from texts that the model wants to write.
    banned = [cut for text in free for cut in (text[1:4].strip(), text[5:11].strip()) if cut]
    assert len(banned) > 3
    found = predictor.search(TEXTS, beam_size=1, max_steps=12, banned=banned)
    assert best_tokens(found) == [greedy_without(predictor, text, banned, 12) for text in TEXTS]
    for search in SEARCHES:
        texts = predictor.generate(TEXTS, max_steps=12, banned=banned, **search)
        assert not any(phrase in text for phrase in banned for text in texts)


def likelihoods(predictor, text, choices):
    """By the training loss, which shares nothing with the walk."""
    (source,), targets = (
        predictor.reader.encode_sources([text]),
        predictor.model.tokenizer.encode(choices),
    )
    return dict(zip(choices, score_ids(predictor, [source] * len(choices), targets)))


@pytest.mark.parametrize("n_best", [1, 7, 300])
def test_the_likeliest_choices_are_found_whatever_the_beam_and_steps(
    predictor, n_best, each_runner
):
    words = ["Das", "Haus", "ist", "klein", "Hund"]
    many = [" ".join(own) for n in (2, 3) for own in itertools.product(words, repeat=n)]
    found = predictor.search(TEXTS[:3], choices=many, beam_size=1, max_steps=1, n_best=n_best)
    for text, outputs in zip(TEXTS, found):
        scores = likelihoods(predictor, text, many)
        assert [out.text for out in outputs] == sorted(scores, key=scores.get)[::-1][:n_best]
        assert [out.score for out in outputs] == pytest.approx(
            [scores[out.text] for out in outputs], abs=1e-3
        )


def test_choosing_costs_what_the_job_needs(predictor, steps):
    def cost(labels, **how):
        steps.clear()
        predictor.generate(["a"], choices=labels, **how) if how else predictor.classify(
            ["a"], labels
        )
        rows = [row for step in steps for row in step]
        return len(rows), max(max(row.path) for row in rows)

    words = SENTENCES[1].split() + SENTENCES[5].split()
    many = [" ".join(own) for own in itertools.product(words, repeat=3)]
    (ranking, _), (choosing, _) = cost(many), cost(many, extra_steps=3)
    assert choosing < ranking / 2
    long = [f"{text} {' '.join(SENTENCES[:4])}" for text in many[:160]]
    rows, columns = cost(long)
    longest = max(map(len, predictor.model.tokenizer.encode(long)))
    assert rows > 50 * longest and columns < longest + 160


def test_a_sampled_choice_is_drawn_by_its_probability(predictor):
    scores = torch.tensor(list(likelihoods(predictor, "a", CHOICES).values()))
    (outputs,) = predictor.search(["a"], choices=CHOICES, temperature=20, n_best=1000, seed=0)
    counts = Counter(output.text for output in outputs)
    shares = [counts[choice] / 1000 for choice in CHOICES]
    assert shares == pytest.approx((scores / 20).softmax(0).tolist(), abs=0.05) and min(shares) > 0


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_choices_combine_with_bans_and_prefixes(predictor, search):
    assert set(predictor.generate(TEXTS, choices=CHOICES, **search)) <= set(CHOICES)
    narrowed = predictor.generate(
        TEXTS[:2], choices=CHOICES, banned=["Haus"], target_prefixes=["Das", "V"], **search
    )
    assert narrowed == ["Das Wasser", "Vielen  Dank!"]


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_each_output_begins_with_its_own_prefix(predictor, search):
    prefixes = ["Das Haus ", "", "Ein Hu", "Das ", "", "Vielen"]
    options = {"max_steps": 14, "batch_size": 4, **search}
    texts = predictor.generate(TEXTS, target_prefixes=prefixes, **options)
    assert all(map(str.startswith, texts, prefixes))
    assert texts[1::3] == predictor.generate(TEXTS, **options)[1::3]


def test_after_its_prefix_an_output_goes_on_as_the_model_would(predictor):
    free = best_tokens(predictor.search(TEXTS[:1], beam_size=1, max_steps=9, target_prefixes="Das"))
    source = Tokens.padded(predictor.reader.encode_sources(TEXTS[:1]), "cpu")
    tokens = predictor.model.tokenizer.encode(["Das"])[0][:-1]
    while len(tokens) < len(free[0]):
        tokens.append(
            int(next_log_probs(predictor, *source, torch.tensor([[0, *tokens]])).argmax())
        )
    assert free == [tokens]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"choices": ["Das Haus"], "banned": ["Haus"]}, "No choice.*banned"),
        ({"choices": ["🦙", "🐪"]}, "cannot tell '🦙' from '🐪'"),
        ({"target_prefixes": ["Das Haus"], "banned": ["Haus"]}, "'Das Haus' holds.*banned"),
        (
            {"target_prefixes": ["Das Haus ist"], "max_steps": 1},
            "max_steps and extra_steps allow 1",
        ),
        ({"target_prefixes": ["🦙"]}, "the tokenizer lacks"),
    ],
)
def test_options_that_leave_no_output_are_named(predictor, options, message):
    with pytest.raises(InputError, match=message):
        predictor.search(["a"], **options)


@pytest.mark.parametrize("most_rows", [2, 64])
@pytest.mark.parametrize("family", ["t5", "umt5"])
def test_classify_is_the_softmax_of_scores_and_encodes_once(
    make_checkpoint, family, most_rows, monkeypatch
):
    monkeypatch.setattr(choices, "MOST_ROWS", most_rows)
    predictor, encoded = T5HeadsPredictor.load(make_checkpoint(family)), []
    expected = torch.tensor([predictor.score([text] * 5, CHOICES) for text in TEXTS]).softmax(1)
    predictor.model.t5.encoder.register_forward_pre_hook(lambda _, rows: encoded.append(rows[0]))
    found = predictor.classify(TEXTS, CHOICES, batch_size=4)
    assert sum(map(len, encoded)) == sum(map(len, predictor.reader.encode_sources(TEXTS)))
    assert all(list(row) == CHOICES for row in found)
    ours = torch.tensor([list(row.values()) for row in found])
    torch.testing.assert_close(ours.log(), expected.log(), atol=1e-3, rtol=1e-4)
