"""Fewer layers and neurons."""

import json

import pytest
import torch

from allennlp_t5heads import Examples, prune_heads, read_checkpoint
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.surgery import resize_layers
from support.checkpoints import reference_model
from support.commands import run_allennlp
from support.surgery import assert_same_logits, distance, variant
from support.texts import PAIRS


def changed(checkpoint, edit):
    weights = {name: tensor.clone() for name, tensor in checkpoint.weights.items()}
    for name, tensor in weights.items():
        edit(name, tensor)
    return checkpoint.replace(weights=weights)


@pytest.mark.parametrize("family", ["t5", "t5_v1_1", "umt5"])
def test_a_resized_model_equals_its_export(family, make_checkpoint, pairs_file, tmp_path):
    archive, folder = tmp_path / "small.tar.gz", tmp_path / "export"
    flags = ["--encoder-layers", 1, "--decoder-layers", 1, "--feedforward-size", 20, "--json"]
    model = make_checkpoint(family)
    result = run_allennlp("t5heads", "resize", model, archive, "--data", pairs_file, *flags)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["decoder_layers_before"], report["decoder_layers_after"]) == (2, 1)
    assert run_allennlp("t5heads", "export", archive, folder).returncode == 0

    checkpoint, theirs = read_checkpoint(archive), reference_model(folder)
    config = theirs.config
    assert (config.num_layers, config.num_decoder_layers, config.d_ff) == (1, 1, 20)
    examples = Examples(checkpoint, PAIRS)
    module, batch = examples.load(checkpoint), next(examples.batches())
    with torch.no_grad():
        expected = theirs(*batch.source, labels=batch.target.ids).logits[batch.target.mask]
        found = module.logits(batch.decode(module).hidden)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["t5", "umt5"])
@pytest.mark.parametrize("idle", [0, 1])
def test_the_layer_that_does_nothing_goes(family, idle, make_checkpoint):
    def silence(name, tensor):
        if f"blocks.{idle}." in name and name.endswith(("output.weight", "wo.weight")):
            tensor.zero_()

    checkpoint = read_checkpoint(make_checkpoint(family))
    checkpoint = prune_heads(checkpoint, Examples(checkpoint, PAIRS), heads=[("cross", 1, 0)])
    checkpoint = changed(checkpoint, silence)
    own_answers = Examples(checkpoint, [source for source, _ in PAIRS[:4]])
    smaller = resize_layers(checkpoint, own_answers, encoder_layers=1, decoder_layers=1)
    assert smaller.geometry.num_encoder_layers == smaller.geometry.num_decoder_layers == 1
    assert_same_logits(checkpoint, smaller)


def test_a_neurons_twin_stands_in_for_it(tiny_checkpoint):
    def pair_up(name, tensor):
        if ".wi" in name:
            tensor[1::2] = tensor[::2]

    checkpoint = changed(read_checkpoint(tiny_checkpoint), pair_up)
    examples = Examples(checkpoint, PAIRS)
    refitted, cut = (
        resize_layers(checkpoint, examples, feedforward_size=42, refit=refit)
        for refit in (True, False)
    )
    assert distance(checkpoint, refitted) < 1e-4 * distance(checkpoint, cut)


def test_dead_neurons_go_with_their_biases(tiny_checkpoint):
    def kill(name, tensor):
        if name.endswith("wi.bias"):
            tensor[3:9] = -100

    checkpoint = changed(variant(tiny_checkpoint, "dot_product shaw"), kill)
    smaller = resize_layers(checkpoint, Examples(checkpoint, PAIRS), feedforward_size=10)
    assert_same_logits(checkpoint, smaller)


def test_sizes_cannot_grow(tiny_checkpoint):
    checkpoint = read_checkpoint(tiny_checkpoint)
    with pytest.raises(InputError, match="--decoder-layers is 3, but the model has 2"):
        resize_layers(checkpoint, Examples(checkpoint, PAIRS), decoder_layers=3)
