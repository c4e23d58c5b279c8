"""Greedy search and beams, against AllenNLP's loop, transformers and the model's own scores."""

import json
import shutil

import pytest
import torch
from allennlp.nn.beam_search import BeamSearch, Constraint, FinalSequenceScorer

from allennlp_t5heads import T5HeadsModule, T5HeadsPredictor
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.settings import GnmtScorer, SearchSettings
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import Tokens
from allennlp_t5heads.testing import AWKWARD_SIZES
from support.checkpoints import reference_model
from support.scoring import score_ids
from support.searches import best_tokens, by_allennlp, ended, with_block
from support.texts import SENTENCES

TEXTS = SENTENCES[:14]


@Constraint.register("test-parity")
class AlternatingParity(Constraint):
    """Odd and even ids take turns, so the result depends on each beam's own state."""

    def init_state(self, batch_size):
        return [[{"last": 0}] for _ in range(batch_size)]

    def apply(self, state, class_log_probabilities):
        for row, beams in enumerate(state):
            for beam, own in enumerate(beams):
                class_log_probabilities[row, beam, own["last"] % 2 + 2 :: 2] = -torch.inf
        return class_log_probabilities

    def _update_state(self, state, last_prediction):
        return [[{"last": token} for token in row] for row in last_prediction.tolist()]


@FinalSequenceScorer.register("test-worst")
class WorstFirst(FinalSequenceScorer):
    def score(self, predictions, log_probabilities, end_index):
        return -log_probabilities


@BeamSearch.register("test-reversed")
class ReversedSearch(BeamSearch):
    def search(self, *arguments):
        tokens, scores = super().search(*arguments)
        return tokens.flip(1), scores


@pytest.mark.parametrize(
    "keys",
    [
        {"beam_size": 1},
        {"beam_size": 1, "min_steps": 9},
        {"beam_size": 4},
        {"beam_size": 3, "min_steps": 7, "final_sequence_scorer": {"type": "gnmt"}},
        {"beam_size": 2, "final_sequence_scorer": {"type": "test-worst"}},
        {"beam_size": 3, "per_node_beam_size": 2},
        {"beam_size": 2, "constraints": [{"type": "repeated-ngram-blocking", "ngram_size": 2}]},
        {"beam_size": 3, "constraints": [{"type": "test-parity"}]},
        {"beam_size": 2, "type": "test-reversed"},
    ],
    ids=str,
)
def test_every_beam_is_allennlps(tiny_checkpoint, keys, each_runner):
    predictor = with_block(tiny_checkpoint, max_steps=20, **keys)
    predictor.model.t5.lm_head.weight.data[1] *= 1.2  # so that even the best outputs end early
    tokens, scores = by_allennlp(predictor, TEXTS)
    # Five at a time, so that sentences of all ages share a step.
    found = predictor.search(TEXTS, batch_size=5, n_best=keys["beam_size"])
    assert [[output.tokens for output in outputs] for outputs in found] == tokens
    ours = torch.tensor([[output.score for output in outputs] for outputs in found])
    torch.testing.assert_close(ours, scores, atol=1e-4, rtol=1e-5)
    assert len(set(map(len, best_tokens(found)))) > 1
    assert all(out.truncated == (out.tokens[-1] != 1) for outputs in found for out in outputs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.5},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 0.7},
    ],
    ids=str,
)
def test_greedy_tokens_are_transformers(predictor, tiny_checkpoint, options):
    ids, mask = Tokens.padded(predictor.reader.encode_sources(TEXTS), "cpu")
    spare = range(len(predictor.model.tokenizer), predictor.model.t5.geometry.vocab_size)
    expected = reference_model(tiny_checkpoint).generate(
        ids, attention_mask=mask, max_length=25, bad_words_ids=[[i] for i in spare], **options
    )
    found = predictor.search(TEXTS, beam_size=1, max_steps=24, batch_size=5, **options)
    assert best_tokens(found) == [ended(row[1:], 1) for row in expected.tolist()]
    assert predictor.generate(TEXTS, 1, 24, **options) == [outputs[0].text for outputs in found]


@pytest.mark.parametrize(
    "options",
    [
        {"beam_size": 3, "n_best": 3, "length_penalty": 0.5},
        {"beam_size": 3, "repetition_penalty": 2.0, "min_steps": 3},
        {"beam_size": 1, "repetition_penalty": 2.0},
        {"temperature": 2.0, "top_k": 5, "n_best": 3, "seed": 0},
    ],
    ids=str,
)
def test_log_prob_is_the_models_whatever_steered_the_search(predictor, options, each_runner):
    found = predictor.search(TEXTS[:4], max_steps=12, **options)
    for source, outputs in zip(predictor.reader.encode_sources(TEXTS), found):
        targets = [output.tokens for output in outputs]
        expected = score_ids(predictor, [source] * len(outputs), targets)
        assert [output.log_prob for output in outputs] == pytest.approx(expected, abs=1e-3)
        for output in outputs:
            assert len(output.token_log_probs) == len(output.tokens)
            assert sum(output.token_log_probs) == pytest.approx(output.log_prob)
        assert len(outputs) == options.get("n_best", 1)
        assert sorted(outputs, key=lambda output: -output.score) == outputs
        if "length_penalty" in options:
            scores = [log_prob / len(ids) ** 0.5 for log_prob, ids in zip(expected, targets)]
            assert [output.score for output in outputs] == pytest.approx(scores, abs=1e-3)


def test_extra_steps_counts_from_each_source(predictor):
    found = predictor.search(TEXTS, beam_size=2, extra_steps=2, min_steps=60, batch_size=5)
    sources = predictor.reader.encode_sources(TEXTS)
    assert list(map(len, best_tokens(found))) == [len(source) + 2 for source in sources]


@pytest.mark.parametrize("options", [{"beam_size": 1}, {"beam_size": 3}, {"top_p": 0.9}], ids=str)
def test_an_id_without_text_is_never_chosen(own_predictor, options):
    size, output_layer = len(own_predictor.model.tokenizer), own_predictor.model.t5.lm_head
    bias = 50.0 * (torch.arange(output_layer.out_features) >= size)
    output_layer.register_forward_hook(lambda _, inputs, logits: logits + bias)
    assert (
        max(max(best_tokens(own_predictor.search(TEXTS, max_steps=4, **options)), key=max)) < size
    )


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "seed": 3}], ids=str)
@pytest.mark.parametrize("family", ["t5", "byt5"])
def test_a_stream_joins_to_the_whole_text(make_checkpoint, family, options):
    predictor = T5HeadsPredictor.load(make_checkpoint(family))
    streams = [list(predictor.stream(text, max_steps=16, **options)) for text in [*TEXTS[:6], ""]]
    assert list(map("".join, streams)) == predictor.generate([*TEXTS[:6], ""], 1, 16, **options)
    assert max(map(len, streams)) > 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 3, "beam_size": 4}, "top_k asks for sampling, and beam_size 4"),
        ({"n_best": 5}, "n_best is 5, but beam_size is only 4"),
        ({"min_steps": 9, "max_steps": 8}, r"min_steps is 9.*max_steps \(8\)"),
        ({"temperature": 0}, "temperature is 0"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"temperature": 10**400}, "temperature is too large"),
        ({"length_penalty": -(10**400)}, "length_penalty is too large"),
        ({"beam_size": 2.5}, "beam_size is 2.5"),
        ({"banned": "word"}, "banned is 'word', but must be a list"),
        ({"choices": []}, "one or more texts"),
        ({"num_beams": 2}, "Did you mean beam_size"),
        ({"beam_size": 10**6}, "from 1 to 1000"),
        ({"top_k": 5, "n_best": 10**9}, "from 1 to 1000"),
        ({"top_pp": 0.5}, "Did you mean top_p"),
        ({"target_prefixes": ["a", "b"]}, "1 texts but 2 target_prefixes"),
    ],
)
def test_contradictions_are_named(predictor, options, message):
    with pytest.raises(InputError, match=message):
        predictor.search(["a"], **options)


def test_a_calls_options_win_over_the_blocks(tiny_checkpoint, predictor):
    sampling = with_block(tiny_checkpoint, top_p=0.9, seed=1, max_steps=6)
    assert sampling.search(TEXTS) == predictor.search(TEXTS, top_p=0.9, seed=1, max_steps=6)
    assert sampling.search(TEXTS, beam_size=2) == predictor.search(TEXTS, beam_size=2, max_steps=6)
    with pytest.raises(InputError, match="beam_search: top_p asks for sampling"):
        with_block(tiny_checkpoint, top_p=0.9, beam_size=4)
    with pytest.raises(InputError, match="beam_search: num_beams .*Did you mean beam_size"):
        with_block(tiny_checkpoint, num_beams=4)


def test_generation_config_is_announced_and_used_on_request(tiny_checkpoint, tmp_path, caplog):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    keys = {"num_beams": 2, "max_length": 7, "no_repeat_ngram_size": 1, "typical_p": 0.5}
    (folder / "generation_config.json").write_text(json.dumps(keys))
    predictor = T5HeadsPredictor.load(folder)
    expected = predictor.search(TEXTS, beam_size=2, max_steps=6, no_repeat_ngram_size=1)
    assert "sets max_length=7, typical_p=0.5, which this search does not use" in caplog.text
    assert predictor.search(TEXTS, generation_config=True) == expected
    assert "sets typical_p, which this search leaves out" in caplog.text
    assert with_block(folder, generation_config=True).search(TEXTS) == expected


def test_a_length_penalty_of_zero_in_generation_config_counts(caplog):
    generation = {"length_penalty": 0.0, "min_length": 0, "do_sample": False}
    settings = SearchSettings(None, T5HeadsModule(**AWKWARD_SIZES), None, generation)
    assert settings.under({}).length_penalty is None
    assert "sets length_penalty=0.0, which this search does not use" in caplog.text
    assert settings.under({"generation_config": True}).length_penalty == 0


@pytest.mark.parametrize(("length", "divisor"), [(1, 1), (7, 1.515717), (25, 2.626528)])
def test_gnmt_penalty(length, divisor):
    tokens = torch.tensor([[[5] * (length - 1) + [1, 1, 1]]])
    score = GnmtScorer().score(tokens, torch.tensor([[-1.0]]), end_index=1)
    assert score.item() == pytest.approx(-1 / divisor)


def test_a_partial_block_keeps_our_defaults(tiny_checkpoint):
    expected = SearchOptions(min_steps=2, model_name=str(tiny_checkpoint))
    assert with_block(tiny_checkpoint, min_steps=2).model.options == expected


def test_a_position_table_limits_the_search():
    module = T5HeadsModule(decoder_attention="linear", **AWKWARD_SIZES)
    assert SearchSettings(None, module, None, {}).options.max_steps == 8
    with pytest.raises(InputError, match="max_steps is 9.*max_positions"):
        SearchSettings({"max_steps": 9}, module, None, {})
