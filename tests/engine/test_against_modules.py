"""Each set of kernels against one whole pass of the modules, on sizes that divide nothing.

TEST_ENGINE names emulated kernels, as `make test-processors` does, or a sanitized build's file.
"""

import copy
import os
import random
from pathlib import Path

import numpy
import pytest
import torch

from allennlp_t5heads.checkpoints.checkpoint import weights_of
from allennlp_t5heads.decoding import runners
from allennlp_t5heads.engine import library, native
from allennlp_t5heads.engine.rows import Row
from allennlp_t5heads.geometry import ACTIVATIONS, SITES, Geometry
from allennlp_t5heads.layers.batches import Tokens
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from support import engine_builds

OTHER = os.environ.get("TEST_ENGINE")
# Of a log-probability, against modules with the same rounded weights. float32 rounds at 2^-24, a
# narrow cache at 2^-9, and int8 rounds the rows and the output layer at 2^-7 too.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05, "int8": 0.2}
SCREEN_TOLERANCE = 2e-3  # of the unlikely tokens of a whole row, which stay in 16 bits


@pytest.fixture(scope="module", params=[OTHER] if OTHER else library.available())
def build(request, tmp_path_factory):
    if not OTHER:
        return library._built(request.param)
    if OTHER in library.KERNELS:
        return engine_builds.emulated(OTHER, tmp_path_factory.mktemp(OTHER))
    return library.Library.load("sanitized", Path(OTHER))


@pytest.fixture(autouse=True)
def engine(build, monkeypatch):
    monkeypatch.setattr(runners, "chosen_library", lambda: build)
    monkeypatch.setattr(native, "_LINE", 1)  # No slack after a buffer hides an overrun.
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def random_module(seed):
    pick = random.Random(seed).choice
    layers = {"encoder": pick([1, 2]), "decoder": pick([1, 3])}
    heads = pick([1, 3, 5])
    kept = {
        site: [
            [0, heads - 1][: pick([1, 2 - (heads == 1)])]
            for _ in range(layers.get(site, layers["decoder"]))
        ]
        for site in SITES
        if pick([False, False, True])
    }
    is_t5 = seed % 4 != 3
    geometry = Geometry(
        vocab_size=pick([13, 257, 601]),
        hidden_size=pick([19, 37, 131]),
        num_attention_heads=heads,
        attention_head_size=pick([1, 7, 35, 64]),
        value_head_size=pick([None, 5, 67]),
        feedforward_size=pick([3, 67, 1031]),
        num_encoder_layers=layers["encoder"],
        num_decoder_layers=layers["decoder"],
        activation=ACTIVATIONS[seed // 2 % 4],
        gated_feedforward=seed % 2 == 0,
        positions=pick(["relative", "relative_per_layer"] if is_t5 else ["sinusoidal", "learned"]),
        relative_attention_num_buckets=pick([6, 32]),
        relative_attention_max_distance=pick([17, 128]),
        max_positions=600,
        bias=not is_t5,
        norm="rms" if is_t5 else "layer",
        norm_position="pre" if is_t5 else pick(["pre", "post", "post"]),
        attention_norm_epsilon=pick([None, 0.1]),
        scale_energies=not is_t5,
        scale_embeddings=not is_t5,
        tie_word_embeddings=False,
        scale_output=pick([False, True]),
        share_embeddings=pick([False, True]),
        kept_heads=kept or None,
    )
    torch.manual_seed(seed)
    module = EncoderDecoder.from_geometry(geometry).eval().requires_grad_(False)
    for name, weight in module.named_parameters():
        if weight.dim() == 1 or "relative_attention_bias" in name:
            weight += 0.3 * torch.randn_like(weight)
    return module


class Case:
    """A source with a tree of outputs. The long ones cross a stretch of the running softmax."""

    def __init__(self, rng, vocabulary, source_length, size):
        self.source = rng.integers(vocabulary, size=source_length).tolist()
        self.rows, self.inputs = [], []
        columns = rng.permutation(size + 5).tolist()
        for node in range(size):
            parent = node - 1 if size > 100 or not node else int(rng.integers(node))
            token = int(rng.integers(vocabulary))
            past, inputs = (self.rows[parent].path, self.inputs[parent]) if node else ((), [])
            mask = numpy.packbits(rng.random(vocabulary) < 0.3, bitorder="little")
            asks = [{"best": 1}, {"best": 5, "allowed": mask}, {"given": [0, vocabulary - 1]}]
            ask = [*asks, {"best": 2, "whole": True}][int(rng.integers(4))]
            self.rows.append(Row(token, (*past, columns[node]), **ask))
            self.inputs.append([*inputs, token])

    def log_probs(self, module):
        source = module.encode(*Tokens.padded([self.source], "cpu"))

        def run(inputs):
            hidden = module.decode(*Tokens.padded([inputs], "cpu"), source).hidden
            return module.logits(hidden).log_softmax(1)

        if len(self.rows) > 100:
            return run(self.inputs[-1]).numpy()
        return torch.stack([run(inputs)[-1] for inputs in self.inputs]).numpy()


def cases_for(seed, vocabulary):
    rng = numpy.random.default_rng(seed)
    sizes = [
        (1, 1),
        (18, 9),
        (33, 4),
        (531, 2) if seed % 3 == 0 else (5, 263 if seed % 3 == 1 else 2),
    ]
    return [Case(rng, vocabulary, *size) for size in sizes]


def offers_for(module, precision, cases, rows_a_step):
    runner = runners.runner_for(module, precision, module.geometry.vocab_size - 2)
    assert isinstance(runner, native.Engine)
    *_, caches = runner.encode([case.source for case in cases])
    offers = [[] for _ in cases]
    for start in range(0, max(len(case.rows) for case in cases), rows_a_step):
        rows = [case.rows[start : start + rows_a_step] for case in cases]
        found = iter(runner.step(caches, rows))
        for own, its_rows in zip(offers, rows):
            own += [next(found) for _ in its_rows]
    return offers


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("seed", range(8))
def test_offers_are_the_modules(seed, precision):
    module, tolerance = random_module(seed), TOLERANCES[precision]
    size = module.geometry.vocab_size
    cases = cases_for(seed, size)
    reference = copy.deepcopy(module)
    reference.adopt_weights(weights_of(reference), precision)
    # Half of the models keep their float32 weights, as one does that is being validated.
    found = offers_for(reference if seed % 2 else module, precision, cases, 300)
    for case, offers in zip(cases, found):
        for row, offer, expected in zip(case.rows, offers, case.log_probs(reference)):
            assert offer.log_probs == pytest.approx(expected[offer.tokens], abs=tolerance)
            if row.given:
                assert offer.tokens == row.given
                continue
            allowed = numpy.arange(size - 2)
            if row.allowed is not None:
                allowed = numpy.unpackbits(
                    row.allowed, count=size - 2, bitorder="little"
                ).nonzero()[0]
            assert set(offer.tokens) <= set(allowed) and len(set(offer.tokens)) == len(offer.tokens)
            best = numpy.sort(expected[allowed])[::-1][: row.best]
            assert offer.log_probs == pytest.approx(best, abs=tolerance)
            if row.whole:
                error = abs(offer.logits - offer.normaliser - expected).max()
                assert error < max(tolerance, SCREEN_TOLERANCE)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("seed", range(3))
def test_no_bit_depends_on_the_batch_the_calls_or_the_threads(seed, precision, monkeypatch):
    def bits(offers):
        return [(*offer[:2], offer.normaliser) for offer in offers]

    module = random_module(seed)
    cases = cases_for(seed, module.geometry.vocab_size)
    module.adopt_weights(weights_of(module), precision)
    torch.set_num_threads(1 if OTHER == "neon" else 3)
    together = offers_for(module, precision, cases, 300)
    torch.set_num_threads(1)
    monkeypatch.setattr(native, "_CALL_ROWS", 13)
    for case, offers in zip(cases, together):
        (alone,) = offers_for(module, precision, [case], 1 if len(case.rows) < 100 else 50)
        assert bits(alone) == bits(offers)


def test_the_screen_finds_a_winner_that_its_integers_cannot_see():
    module = random_module(0)
    (case,) = cases = [Case(numpy.random.default_rng(0), 13, 3, 1)]
    case.rows[0] = case.rows[0]._replace(best=1, given=(), allowed=None)
    source = module.encode(*Tokens.padded([case.source], "cpu"))
    hidden = module.decode(*Tokens.padded(case.inputs, "cpu"), source).hidden[0]
    weight = module.lm_head.weight
    for winner in range(0, len(weight) - 2, len(weight) // 8):
        # Every row has the same logit, up to rounding, and so the screen's order is its errors'.
        weight.normal_()
        weight -= (weight @ hidden).unsqueeze(1) * hidden / (hidden @ hidden)
        weight[winner] += 1e-4 * hidden / (hidden @ hidden) * weight[winner].norm()
        assert offers_for(module, "float32", cases, 1)[0][0].tokens == [winner]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_shows_in_the_normaliser(precision, value):
    for name in ("encoder.blocks.0.layer.0.self_attention.value.weight", "lm_head.weight"):
        module = random_module(2)
        module.state_dict()[name][0] = value
        offers = offers_for(module, precision, cases_for(2, module.geometry.vocab_size), 9)
        assert not any(numpy.isfinite(offer.normaliser) for own in offers for offer in own)
