import pytest
import torch

from allennlp_t5heads.analysis.attention_maps import MAX_TOKENS, attention_maps
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.t5_module import TransformerModule
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer
from support.analysed_models import attentive_reference, from_scratch, pretrained, reference_weights
from support.texts import PAIRS


@pytest.fixture(scope="module")
def tokenizer(tiny_checkpoint):
    return TextTokenizer.load(tiny_checkpoint)


@pytest.mark.parametrize("family", ["t5_v1_1", "t5", "umt5", "byt5"])
def test_weights_equal_transformers_output_attentions(make_checkpoint, family):
    folder = make_checkpoint(family)
    module, sources, targets = pretrained(folder)
    maps = attention_maps(
        module.train(), TextTokenizer.load(folder), sources[2], targets[2], PAIRS[2]
    )
    assert module.training
    expected = reference_weights(attentive_reference(folder), sources[2], targets[2])
    for name, site in maps.sites.items():
        torch.testing.assert_close(site.weights, expected[name], atol=1e-5, rtol=1e-4)
        assert site.weights.shape[2:] == (len(site.queries), len(site.keys))
    assert (maps.source, maps.target) == PAIRS[2]


def test_a_decoder_slot_is_named_by_its_prediction_and_sees_the_inputs_before(tokenizer):
    maps = attention_maps(from_scratch(), tokenizer, [5, 6, 1], [7, 8, 1])
    first, second = tokenizer.pieces([7, 8])
    assert maps.decoder.queries == maps.cross.queries == [first, second, "</s>"]
    assert maps.decoder.keys == ["<start>", first, second]
    assert maps.cross.keys == maps.encoder.keys == tokenizer.pieces([5, 6, 1])


def test_variants_without_a_softmax_give_their_raw_weights(tokenizer):
    module = from_scratch(TransformerModule, encoder_attention="fnet", decoder_attention="gaussian")
    maps = attention_maps(module, tokenizer, [5, 6, 7, 1], [8, 1])
    fourier = torch.tensor([[1, 1, 1, 1], [1, 0, -1, 0], [1, -1, 1, -1], [1, 0, -1, 0]]) / 2
    torch.testing.assert_close(maps.encoder.weights, fourier.expand(2, 3, 4, 4))
    assert maps.decoder.weights[0, 0, 0].tolist() == pytest.approx([0.241971, 0], abs=1e-6)
    assert [site.softmax for site in maps.sites.values()] == [False, False, True]


def test_pruned_models_show_their_heads_under_the_original_numbers(tokenizer):
    whole = from_scratch(TransformerModule)
    pruned = from_scratch(TransformerModule, kept_heads={"encoder": [[0, 2], [1]]})
    rows = [0, 1, 2, 3, 8, 9, 10, 11]  # of heads 0 and 2
    first = "encoder.blocks.0.layer.0.self_attention"
    weights = {
        name: weight[rows] if first in name else weight
        for name, weight in whole.state_dict().items()
        if name.startswith((f"{first}.query", f"{first}.key", "token_embeddings"))
    }
    pruned.load_state_dict(weights, strict=False)
    before, after = (attention_maps(m, tokenizer, [5, 6, 1], [7, 1]) for m in (whole, pruned))
    assert (after.encoder.heads, after.cross.heads) == ([[0, 2], [1]], [[0, 1, 2]])
    torch.testing.assert_close(after.encoder.weights[0, ::2], before.encoder.weights[0, ::2])
    assert after.encoder.weights.sum(3).mean(2).round().tolist() == [[1, 0, 1], [0, 1, 0]]


def test_the_limit_on_tokens(tokenizer):
    module, longest = from_scratch(), [5] * MAX_TOKENS
    assert len(attention_maps(module, tokenizer, longest, longest).cross.keys) == 256
    with pytest.raises(InputError, match="source is longer than the 256 tokens"):
        attention_maps(module, tokenizer, longest + [1], [1])
    with pytest.raises(InputError, match="target is longer than the 256 tokens"):
        attention_maps(module, tokenizer, [1], longest + [1])
