import math

import pytest
import torch
import torch.nn.functional as F
from allennlp.common import Params
from allennlp.modules.attention import Attention
from allennlp.modules.transformer.attention_module import AttentionModule, T5Attention
from torch.testing import assert_close

from allennlp_t5heads import HeadAttention
from allennlp_t5heads.attention.dot_product import bucket_table
from allennlp_t5heads.attention.positional import clipped_offsets
from allennlp_t5heads.attention.span import Span, sinusoids
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.dropout import dropout
from allennlp_t5heads.layers.layout import Layout

AWKWARD = dict(
    hidden_size=10, num_attention_heads=3, attention_head_size=4, value_head_size=5, max_positions=8
)
SIZES = [
    dict(hidden_size=512, num_attention_heads=8, attention_head_size=64),
    dict(hidden_size=512, num_attention_heads=6, attention_head_size=64, bias=False),
    AWKWARD,
]
COUNTS = [
    ("dot_product", {}, (1_050_624, 786_432, 589)),
    ("shaw", {}, (1_067_520, 799_104, 649)),
    ("fnet", {}, (525_312, 393_216, 325)),
    ("gaussian", {}, (525_312, 393_216, 325)),
    ("linear", {}, (656_384, 491_520, 517)),
    ("gated_linear", {}, (920_064, 688_896, 712)),
    ("aposnet", {}, (1_314_304, 983_808, 784)),
    ("aposnet", {"precomputed": True}, (920_064, 688_896, 712)),
    ("rposnet", {}, (1_068_544, 799_872, 712)),
    ("rposnet", {"precomputed": True}, (822_784, 615_936, 640)),
]


def build(name, sizes=AWKWARD, **keys):
    if sizes is AWKWARD and name in ("shaw", "rposnet"):
        keys["clip_distance"] = 2
    torch.manual_seed(0)
    return HeadAttention.from_params(Params({"type": name, **sizes, **keys}))


def weights_of(attention, states, **keys):
    return attention(states, output_attentions=True, **keys).attention_probs


@pytest.mark.parametrize(("name", "keys", "counts"), COUNTS)
def test_parameter_counts(name, keys, counts):
    built = [build(name, sizes, **keys) for sizes in SIZES]
    assert tuple(sum(p.numel() for p in module.parameters()) for module in built) == counts
    assert all(isinstance(module, AttentionModule) for module in built)


def test_sinusoids():
    expected = torch.tensor([[0, 1, 0, 1], [0.841471, 0.540302, 0.010000, 0.999950]])
    assert_close(sinusoids(2, torch.empty(4)), expected)
    assert sinusoids(3, torch.empty(5)).shape == (3, 5)


def test_clipped_offsets():
    layout = Layout(torch.ones(1, 3))
    rows = clipped_offsets(Span.between(layout, layout), 1)[0, 0].tolist()
    assert rows == [[1, 2, 2], [0, 1, 2], [0, 0, 1]]


def test_gaussian_values():
    near, next_to, far = 0.398942, 0.241971, 0.053991
    encoder = weights_of(build("gaussian"), torch.randn(1, 3, 10))[0]
    expected = [[near, next_to, far], [next_to, near, next_to], [far, next_to, near]]
    assert_close(encoder[:, 1], torch.tensor(expected))
    decoder = weights_of(build("gaussian", is_decoder=True), torch.randn(1, 3, 10))[0]
    assert_close(decoder[:, 0], torch.tensor([[next_to, 0, 0], [near, 0, 0], [next_to, 0, 0]]))


def test_fnet_uses_each_sentences_own_length():
    mask = torch.tensor([[True] * 4 + [False] * 2])
    weights = weights_of(build("fnet"), torch.randn(1, 6, 10), attention_mask=mask)
    rows = [[1, 1, 1, 1], [1, 0, -1, 0], [1, -1, 1, -1], [1, 0, -1, 0]]
    assert_close(weights[0, 2, :4, :4], torch.tensor(rows) / 2)


def test_fnet_is_refused_in_a_decoder():
    with pytest.raises(InputError, match="decoder_attention"):
        build("fnet", is_decoder=True)


def test_shaw_follows_its_formula():
    shaw, x = build("shaw"), torch.randn(1, 6, 10)
    queries, keys = shaw.query(x[0]).view(6, 3, 4), shaw.key(x[0]).view(6, 3, 4)
    table = shaw.relative_keys.weight.view(5, 3, 4)
    energies = torch.empty(3, 6, 6)
    for i in range(6):
        for j in range(6):
            offset = max(-2, min(2, j - i)) + 2
            energies[:, i, j] = (queries[i] * (keys[j] + table[offset])).sum(1)
    assert_close(weights_of(shaw, x)[0], (energies / 2).softmax(-1))


def test_without_relative_keys_shaw_is_dot_product_and_rposnet_uniform():
    shaw, rposnet, plain = build("shaw"), build("rposnet"), build("dot_product")
    for attention in (shaw, rposnet):
        torch.nn.init.zeros_(attention.relative_keys.weight)
    plain.load_state_dict(shaw.state_dict(), strict=False)
    x = torch.randn(2, 5, 10)
    assert_close(shaw(x).hidden_states, plain(x).hidden_states)
    assert_close(weights_of(rposnet, x), torch.full((2, 3, 5, 5), 0.2))


def test_aposnet_follows_the_gated_formula():
    net, x = build("aposnet"), torch.randn(6, 10)
    positions = sinusoids(6, x)
    queries, keys = net.query(positions).view(6, 3, 4), net.key(positions).view(6, 3, 4)
    weights = (torch.einsum("ihd,jhd->hij", queries, keys) / 2).softmax(-1)
    values = F.layer_norm(F.gelu(net.value(x)), (15,)).view(6, 3, 5)
    mixed = torch.einsum("hij,jhd->ihd", weights, values).flatten(1)
    assert_close(net(x[None]).hidden_states[0], net.output(mixed * F.gelu(net.gate(x))))


def test_cross_attention_keeps_the_source_mask():
    attention = build("dot_product", is_decoder=True, is_cross_attention=True)
    x, source = torch.randn(1, 2, 10), torch.randn(1, 5, 10)
    mask = torch.tensor([[True, True, True, False, False]])
    expected = attention(x, source_states=source[:, :3]).hidden_states
    for key in ("attention_mask", "source_attention_mask"):
        assert_close(attention(x, source_states=source, **{key: mask}).hidden_states, expected)


def test_forward_continues_from_past_states():
    attention = build("dot_product", is_decoder=True, relative_attention_num_buckets=8)
    x = torch.randn(2, 5, 10)
    past = attention(x[:, :3], use_cache=True).key_value_state
    assert_close(attention(x[:, 3:], *past).hidden_states, attention(x).hidden_states[:, 3:])


def test_head_mask_silences_a_head():
    attention, x = build("dot_product"), torch.randn(1, 4, 10)
    masked = attention(x, head_mask=torch.tensor([1.0, 0.0, 1.0]).view(1, 3, 1, 1)).hidden_states
    attention.output.weight.data[:, 5:10] = 0
    assert_close(masked, attention(x).hidden_states)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (8, 20), (33, 64)])
def test_buckets_are_t5s(buckets, distance, causal):
    offsets = torch.arange(-distance, distance + 1)
    expected = T5Attention._relative_position_bucket(offsets, not causal, buckets, distance)
    assert torch.equal(bucket_table(buckets, distance, causal, "cpu"), expected)


def test_multi_head_averages_each_heads_weights():
    keys = dict(vector_dim=2, num_attention_heads=2, attention_head_size=1)
    attention = Attention.from_params(Params({"type": "multi_head", **keys}))
    attention.query.weight.data = torch.eye(2)
    attention.key.weight.data = torch.eye(2)
    matrix = torch.tensor([[[math.log(3), 0.0], [0.0, 0.0], [9.0, 9.0]]])
    weights = attention(torch.ones(1, 2), matrix, torch.tensor([[True, True, False]]))
    assert_close(weights, torch.tensor([[(0.75 + 0.5) / 2, (0.25 + 0.5) / 2, 0.0]]))


def test_multi_head_takes_heads_that_do_not_divide():
    keys = dict(vector_dim=10, matrix_dim=7, num_attention_heads=3, attention_head_size=4)
    attention = Attention.from_params(Params({"type": "multi_head", **keys}))
    assert_close(attention(torch.randn(2, 10), torch.randn(2, 5, 7)).sum(1), torch.ones(2))


def test_dropout_drops_its_rate_and_keeps_the_mean():
    torch.manual_seed(0)
    ones = torch.ones(100_001, 4, requires_grad=True)
    dropped = dropout(ones, 0.1, training=True)
    # Each column takes its own 16 bits of a random word.
    assert_close((dropped == 0).float().mean(0), torch.full((4,), 0.1), atol=0.004, rtol=0)
    assert dropped.max().item() == pytest.approx(1 / 0.9, rel=1e-4)
    dropped.sum().backward()
    assert torch.equal(ones.grad, dropped)
    assert dropout(ones, 0.1, training=False) is ones
