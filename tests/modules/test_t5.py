import copy

import pytest
import torch
from allennlp.common import Params
from allennlp.modules.transformer.t5 import T5, T5Output
from torch.testing import assert_close

from allennlp_t5heads import T5HeadsModule, TransformerModule
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.norms import RmsNorm
from allennlp_t5heads.testing import AWKWARD_SIZES, POSITIONS, random_tokens, run


def small(module_class=T5HeadsModule, **keys):
    torch.manual_seed(0)
    return module_class(**{**AWKWARD_SIZES, **keys})


def test_forward_has_the_parents_interface():
    keys = {"beam_search": {"beam_size": 2, "max_steps": 4}, "output_attentions": True}
    block = {"type": "t5heads", "output_all_hidden_states": True, **keys, **AWKWARD_SIZES}
    module = T5.from_params(Params(block)).eval()
    output = module(torch.tensor([[3, 4, 1], [5, 1, 0]]), labels=torch.tensor([[6, 1], [1, 0]]))
    assert isinstance(output, T5Output)
    assert output.logits.shape == (2, 2, 13)
    assert output.predictions.shape[:2] == output.predicted_log_probs.shape == (2, 2)
    assert [weights.shape for weights in output.cross_attentions] == [(2, 3, 2, 3)] * 2
    assert [states.shape for states in output.encoder_all_hidden_states] == [(2, 3, 10)] * 3
    log_probs = output.logits.log_softmax(-1)
    assert_close(output.loss, -(log_probs[0, 0, 6] + log_probs[0, 1, 1] + log_probs[1, 0, 1]) / 3)


def test_labels_of_minus_100_are_padding():
    module, source = small(), torch.tensor([[3, 4, 1]])
    padded = module(source, labels=torch.tensor([[6, 1, -100]])).loss
    assert_close(padded, module(source, labels=torch.tensor([[6, 1]])).loss)


@pytest.mark.parametrize("tied", [True, False])
def test_resizing_keeps_rows_and_tying(tied):
    module = small(tie_word_embeddings=tied).eval()
    source, inputs = random_tokens(4), random_tokens(3)
    before = run(module, source, inputs)[0]
    module.resize_token_embeddings(20)
    after = run(module, source, inputs)[0]
    assert after.size(2) == module.geometry.vocab_size == 20
    assert_close(after[:, :, :13], before)
    assert (module.lm_head.weight is module.decoder.token_embeddings.weight) == tied


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention_head_size": 0}, "attention_head_size is 0"),
        ({"attention_head_sise": 4}, "Did you mean attention_head_size"),
        ({"dropout": 1.5}, "dropout is 1.5"),
        ({"norm_position": "middle"}, "one of pre, post"),
        ({"encoder_attention": {"type": "shaww"}}, "encoder_attention.type is 'shaww'"),
        ({"encoder_attention": {"type": "gaussian", "clip_distance": 2}}, "clip_distance"),
        ({"decoder_attention": {"type": "fnet"}}, "decoder_attention"),
    ],
)
def test_bad_settings_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        small(**keys)


def test_dropout_of_zero_reaches_every_sublayer():
    module, batch = small().train(), (random_tokens(6), random_tokens(6))
    assert torch.equal(run(module, *batch)[0], run(module, *batch)[0])


def test_rms_norm_gradients():
    norm = RmsNorm(5, 1e-3).double()
    torch.nn.init.normal_(norm.weight)
    rows = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, _: norm(x), (rows, norm.weight))
    expected = rows * (rows.square().mean(1, keepdim=True) + 1e-3).rsqrt() * norm.weight
    with torch.no_grad():
        assert_close(norm(rows), expected)


@pytest.mark.parametrize("module_class", [T5HeadsModule, TransformerModule])
@pytest.mark.parametrize("attention", ["aposnet", {"type": "rposnet", "clip_distance": 2}])
def test_precomputed_equals_original(module_class, attention):
    original = small(module_class, encoder_attention=attention, decoder_attention=attention)
    original = original.double().eval()
    module = copy.deepcopy(original)
    module.precompute()
    module.precompute()
    reloaded = module_class.from_geometry(module.geometry).double().eval()
    reloaded.load_state_dict(module.state_dict())
    assert not any("self_attention.query" in name for name in module.state_dict())
    for length in range(1, POSITIONS + 1):
        source, inputs = random_tokens(length, 1), random_tokens(1, length)
        assert_close(run(reloaded, source, inputs)[0], run(original, source, inputs)[0])
    original.beam_search = reloaded.beam_search  # which stops at the end of its tables
    outputs = [m(*source).predictions for m in (reloaded, original)]
    assert torch.equal(*outputs)
    with pytest.raises(InputError, match="max_positions"):
        run(module, random_tokens(POSITIONS + 1), inputs)
    with pytest.raises(InputError, match="precomputed"):
        module.train()(source.ids, labels=inputs.ids)


def test_only_posnets_can_be_precomputed():
    with pytest.raises(InputError, match="dot_product in its encoder"):
        small().precompute()
