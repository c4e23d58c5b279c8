import copy

import pytest
import torch
from allennlp.data import Vocabulary
from allennlp.nn.beam_search import BeamSearch

from allennlp_t5heads import T5HeadsModule
from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.compat import kernels
from allennlp_t5heads.decoding.beams import Hypothesis
from allennlp_t5heads.decoding.searcher import Searcher, padded
from allennlp_t5heads.decoding.settings import GnmtScorer, adjusted, build_beam_search
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.testing import AWKWARD_SIZES
from support.texts import SENTENCES

pytestmark = pytest.mark.classic


@pytest.fixture
def module(tiny_checkpoint):
    return copy.deepcopy(assemble(tiny_checkpoint)[0]).eval()


@pytest.fixture(scope="module")
def sources(tiny_checkpoint):
    return assemble(tiny_checkpoint)[1].encode(SENTENCES)


def settings(module, **keys):
    return build_beam_search({"max_steps": 24, **keys}, module, Vocabulary.empty())


def tokens_of(hypotheses):
    return [hypothesis.tokens for hypothesis in hypotheses]


@torch.no_grad()
def by_allennlp_without_a_cache(module, sources, search):
    """AllenNLP's search over whole passes of the training path: it shares no decoding code."""

    def step(tokens, state):
        state["inputs"] = inputs = torch.cat([state["inputs"], tokens.unsqueeze(1)], dim=1)
        decoded = module.decode(inputs, inputs >= 0, module.encode(state["ids"], state["mask"]))
        return module.logits(decoded.layout.pad(decoded.hidden)[:, -1]).log_softmax(1), state

    ids, mask = padded(sources, "cpu")
    start = torch.full((len(ids),), module.decoder_start_token_id)
    tokens, scores = search.search(start, {"ids": ids, "mask": mask, "inputs": ids[:, :0]}, step)
    best = zip(tokens[:, 0].tolist(), scores[:, 0].tolist())
    return [Hypothesis.ending_at(module.eos_token_id, *pair) for pair in best]


@pytest.mark.parametrize(
    "keys",
    [
        {"beam_size": 1},
        {"beam_size": 1, "min_steps": 9},
        {"beam_size": 4},
        {"beam_size": 3, "min_steps": 7, "final_sequence_scorer": {"type": "gnmt"}},
        {"beam_size": 2, "final_sequence_scorer": {"type": "sequence-log-prob"}},
        {"beam_size": 3, "per_node_beam_size": 2},
        {"beam_size": 2, "constraints": [{"type": "repeated-ngram-blocking", "ngram_size": 2}]},
    ],
    ids=str,
)
def test_our_search_agrees_with_allennlps(module, sources, keys):
    search = settings(module, **keys)
    expected = by_allennlp_without_a_cache(module, sources, search)
    # Five at a time, so that sentences leave batches and the last ones are pooled.
    found = Searcher(module).search(sources, search, batch_size=5)
    assert tokens_of(found) == tokens_of(expected)
    assert [h.score for h in found] == pytest.approx([h.score for h in expected], abs=1e-4)
    assert len({len(h.tokens) for h in found}) > 2
    assert all(h.truncated == (h.tokens[-1] != module.eos_token_id) for h in found)
    assert min(len(h.tokens) for h in found) > keys.get("min_steps", 0)


@pytest.mark.parametrize(
    "sampler",
    [{"type": "top-k", "k": 5}, {"type": "top-p"}, {"type": "multinomial"}, {"type": "gumbel"}],
    ids=str,
)
def test_samplers_draw_as_allennlps_do(module, sources, sampler):
    search = settings(module, beam_size=2, max_steps=8, sampler=sampler)
    sources = sorted(sources[:4], key=len, reverse=True)
    torch.manual_seed(0)
    expected = by_allennlp_without_a_cache(module, sources, search)
    torch.manual_seed(0)
    assert tokens_of(Searcher(module).search(sources, search, 4)) == tokens_of(expected)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_neighbours_change_nothing(module, sources, precision):
    searcher, search = Searcher(module, precision), settings(module, beam_size=1, max_steps=6)
    alone, together = (searcher.search(sources[:12], search, size) for size in (1, 12))
    assert tokens_of(alone) == tokens_of(together)


def test_without_kernels_the_result_is_the_same(module, sources, monkeypatch):
    search = settings(module)
    expected = Searcher(module).search(sources, search, 8)
    monkeypatch.setattr(kernels, "_onednn_works", lambda dtype: False)
    monkeypatch.setattr(kernels, "HAS_FUSED_ATTENTION", False)
    assert tokens_of(Searcher(module).search(sources, search, 8)) == tokens_of(expected)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_narrow_precisions_stay_close(module, sources, precision):
    search = settings(module, beam_size=2, max_steps=2)
    wide, narrow = (Searcher(module, p).search(sources, search, 8) for p in ("float32", precision))
    assert sum(a.tokens == b.tokens for a, b in zip(wide, narrow)) >= 0.7 * len(sources)


def scale_through_data(layer):
    layer.weight.data.mul_(-3)


def scale_by_a_hook(layer):
    layer.register_forward_hook(lambda _, inputs, output: output * -3)


@pytest.mark.parametrize("change", [scale_through_data, scale_by_a_hook])
def test_packed_weights_follow_the_model(module, sources, change):
    searcher, search = Searcher(module), settings(module, beam_size=1)
    before = tokens_of(searcher.search(sources, search, 8))
    change(module.decoder.blocks[0].self_attention.output)
    after = tokens_of(searcher.search(sources, search, 8))
    assert after == tokens_of(by_allennlp_without_a_cache(module, sources, search)) != before


def test_training_works_after_a_search(module, sources):
    Searcher(module).search(sources[:2], settings(module), 2)
    ids, mask = padded(sources[:2], "cpu")
    module.train()(ids, mask, ids).loss.backward()
    assert all(weight.grad is not None for weight in module.parameters())


@pytest.mark.parametrize(("length", "divisor"), [(1, 1), (7, 1.515717), (25, 2.626528)])
def test_gnmt_penalty(length, divisor):
    tokens = torch.tensor([[[5] * (length - 1) + [1, 1, 1]]])
    score = GnmtScorer().score(tokens, torch.tensor([[-1.0]]), end_index=1)
    assert score.item() == pytest.approx(-1 / divisor)


def test_a_partial_block_keeps_our_defaults(module):
    search = build_beam_search({"min_steps": 2}, module, Vocabulary.empty())
    assert (search.beam_size, search.max_steps, search.min_steps) == (4, 256, 2)
    assert search.final_sequence_scorer.length_penalty == 1


def test_a_position_table_limits_the_search():
    module = T5HeadsModule(decoder_attention="linear", **AWKWARD_SIZES)
    assert build_beam_search(None, module, Vocabulary.empty()).max_steps == 8
    with pytest.raises(InputError, match="max_steps is 9.*max_positions"):
        adjusted(BeamSearch(1), module, None, 9)
