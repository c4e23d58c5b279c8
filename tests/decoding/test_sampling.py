"""Samples follow the model's distribution from the first token on, and a seed repeats them."""

from collections import Counter

import numpy
import pytest
import torch
import transformers
from allennlp.nn.beam_search import MultinomialSampler, Sampler
from scipy.stats import chisquare

from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.sampling import draw
from allennlp_t5heads.layers.batches import Tokens
from support.searches import best_tokens, by_allennlp, next_log_probs, with_block
from support.texts import SENTENCES


@Sampler.register("test-own")
class OwnSampler(MultinomialSampler):
    pass


@Sampler.register("test-runners-up")
class RunnersUp(Sampler):
    def sample_nodes(self, log_probs, count, state):
        has_ended = log_probs.max(1, keepdim=True).values == 0
        tokens = log_probs.topk(count + 1).indices
        tokens = torch.where(has_ended, tokens[:, :-1], tokens[:, 1:])
        return log_probs.gather(1, tokens), tokens, state

    def sample_beams(self, log_probs, count, state):
        return (*log_probs.topk(count), state)


def warped(logits, temperature=1.0, top_k=None, top_p=None):
    """The probabilities after transformers' own filters."""
    logits = logits / temperature
    if top_k:
        logits = transformers.TopKLogitsWarper(top_k)(None, logits)
    if top_p:
        logits = transformers.TopPLogitsWarper(top_p)(None, logits)
    return logits.double().softmax(1)[0]


def assert_drawn_from(tokens, probabilities):
    counts = torch.bincount(torch.as_tensor(tokens), minlength=len(probabilities)).double()
    assert not counts[probabilities == 0].any()
    expected = probabilities * len(tokens)
    common = expected >= 5
    assert common.sum() > 1
    cells = [
        torch.cat([side[common], side[~common].sum().view(1) + 1e-9]) for side in (counts, expected)
    ]
    assert chisquare(*(side.numpy() for side in cells)).pvalue > 0.001


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 7},
        {"top_p": 0.3},
        {"temperature": 1.5, "top_k": 200, "top_p": 0.8},
    ],
    ids=str,
)
def test_frequencies_are_those_of_transformers_filters(keys):
    logits = torch.randn(1, 300, generator=torch.Generator().manual_seed(0))
    generators = [numpy.random.default_rng(seed) for seed in range(4000)]
    tokens = [draw(logits[0].numpy(), SearchOptions(**keys), random) for random in generators]
    assert_drawn_from(tokens, warped(logits, **keys))


@pytest.mark.parametrize(
    ("block", "keys"),
    [
        ({"temperature": 0.7}, {"temperature": 0.7}),
        ({"sampler": {"type": "multinomial"}}, {}),
        ({"sampler": {"type": "gumbel", "temperature": 0.7}}, {"temperature": 0.7}),
        ({"sampler": {"type": "top-k", "k": 3}, "beam_size": 4}, {"top_k": 3}),
        ({"sampler": {"type": "top-p", "p": 0.4}, "beam_size": 1}, {"top_p": 0.4}),
        ({"sampler": {"type": "test-own"}, "beam_size": 1}, {}),
    ],
    ids=str,
)
def test_the_first_token_is_sampled(tiny_checkpoint, block, keys):
    predictor = with_block(tiny_checkpoint, max_steps=1, **block)
    torch.manual_seed(0)
    tokens = [ids[0] for ids in best_tokens(predictor.search(["Hund"] * 600, batch_size=600))]
    source = Tokens.padded(predictor.reader.encode_sources(["Hund"]), "cpu")
    log_probs = next_log_probs(predictor, *source, torch.tensor([[0]]))
    assert_drawn_from(tokens, warped(log_probs, **keys))


def test_the_second_token_follows_the_first(predictor):
    (outputs,) = predictor.search(
        ["Hund"], top_k=3, n_best=900, max_steps=2, batch_size=900, seed=0
    )
    ((first, _),) = Counter(output.tokens[0] for output in outputs).most_common(1)
    source = Tokens.padded(predictor.reader.encode_sources(["Hund"]), "cpu")
    log_probs = next_log_probs(predictor, *source, torch.tensor([[0, first]]))
    seconds = [output.tokens[1] for output in outputs if output.tokens[0] == first]
    assert_drawn_from(seconds, warped(log_probs, top_k=3))


def test_a_seed_gives_a_text_the_same_samples_in_any_batch(predictor):
    def samples(texts, **options):
        found = predictor.search(texts, top_p=0.9, n_best=2, max_steps=10, **options)
        return [sorted(output.tokens for output in outputs) for outputs in found]

    texts = SENTENCES[:9]
    together = samples(texts, seed=1)
    assert samples(texts, seed=1, batch_size=1) == together
    assert samples(texts[::-2], seed=1, batch_size=3) == together[::-2]
    assert samples(texts, seed=2) != together != samples(texts) != samples(texts)
    first, again = samples(texts[:1] * 2, seed=1)
    assert together[0] == first != again


def test_a_users_sampler_picks_what_it_picks_in_allennlp(tiny_checkpoint):
    predictor = with_block(tiny_checkpoint, max_steps=9, beam_size=3, sampler="test-runners-up")
    expected = [beams[0] for beams in by_allennlp(predictor, SENTENCES[:8])[0]]
    assert best_tokens(predictor.search(SENTENCES[:8], batch_size=3)) == expected
