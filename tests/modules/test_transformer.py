import pytest
import torch
from allennlp.common import Params
from allennlp.modules.transformer.t5 import T5
from torch.testing import assert_close

from allennlp_t5heads import TransformerModule
from allennlp_t5heads.attention.span import sinusoids
from allennlp_t5heads.testing import AWKWARD_SIZES, random_tokens, run


@pytest.mark.parametrize(
    ("keys", "total"),
    [
        ({}, 63_082_496),
        (dict(num_attention_heads=1, attention_head_size=512), 63_082_496),
        (dict(num_attention_heads=32, attention_head_size=16), 63_082_496),
        (dict(attention_head_size=16, value_head_size=64), 55_990_784),
        (dict(attention_head_size=32, value_head_size=64), 58_354_688),
        (dict(hidden_size=1024, feedforward_size=4096, num_attention_heads=16), 214_245_376),
    ],
)
def test_parameter_counts_of_the_papers_models(keys, total):
    block = {"type": "transformer", "vocab_size": 37_000, "initialize": False, **keys}
    assert sum(weight.numel() for weight in T5.from_params(Params(block)).parameters()) == total


def copy_attention(ours, theirs):
    for name in ("weight", "bias"):
        joined = torch.cat([getattr(layer, name) for layer in (ours.query, ours.key, ours.value)])
        getattr(theirs, f"in_proj_{name}").data = joined
    theirs.out_proj.load_state_dict(ours.output.state_dict())


@pytest.mark.parametrize("norm_position", ["post", "pre"])
def test_layers_equal_torchs_transformer(norm_position):
    torch.manual_seed(0)
    sizes = {**AWKWARD_SIZES, "hidden_size": 12, "value_head_size": 4}
    ours = TransformerModule(norm_position=norm_position, **sizes).double()
    for weight in ours.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    theirs = torch.nn.Transformer(
        12, 3, 2, 2, 7, dropout=0.0, batch_first=True, norm_first=norm_position == "pre"
    ).double()
    for stack, their_stack in ((ours.encoder, theirs.encoder), (ours.decoder, theirs.decoder)):
        their_stack.norm = stack.final_layer_norm
        for block, layer in zip(stack.blocks, their_stack.layers):
            copy_attention(block.self_attention, layer.self_attn)
            if stack is ours.decoder:
                copy_attention(block.layer[1].enc_dec_attention, layer.multihead_attn)
            layer.linear1, layer.linear2 = block.layer[-1].ff_proj.wi, block.layer[-1].ff_proj.wo
            for number, sublayer in enumerate(block.layer, 1):
                setattr(layer, f"norm{number}", sublayer.layer_norm)

    source, inputs = random_tokens(7, 4), random_tokens(5, 6)
    table = ours.token_embeddings.weight
    embedded = [table[ids] * 12**0.5 + sinusoids(ids.size(1), table) for ids, _ in (source, inputs)]
    hidden = theirs(
        *embedded,
        tgt_mask=torch.ones(6, 6, dtype=torch.bool).triu(1),
        src_key_padding_mask=~source.mask,
        memory_key_padding_mask=~source.mask,
    )
    assert_close(run(ours, source, inputs)[0][inputs.mask], (hidden @ table.t())[inputs.mask])


@pytest.mark.parametrize(
    ("attention", "positions", "added"),
    [
        ("dot_product", "sinusoidal", "S"),
        ("dot_product", "learned", "P"),
        ("shaw", "sinusoidal", None),
        ("aposnet", "sinusoidal", "S"),
        ("rposnet", "sinusoidal", "P"),
    ],
)
def test_what_each_variant_adds_to_the_input(attention, positions, added):
    module = TransformerModule(encoder_attention=attention, positions=positions, **AWKWARD_SIZES)
    source, trace = random_tokens(5), []
    module.encode(*source, trace=trace)
    expected = module.token_embeddings(source.ids[0]) * 10**0.5
    if added == "S":
        expected = expected + sinusoids(5, expected)
    if added == "P":
        expected = expected + module.encoder.positions.table[:5] * 10**0.5
    assert_close(trace[0], expected)
