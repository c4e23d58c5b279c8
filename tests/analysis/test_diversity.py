import math
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F

from allennlp_t5heads.analysis.diversity import head_diversity
from allennlp_t5heads.analysis.plots import diversity_figure
from allennlp_t5heads.errors import InputError
from support.analysed_models import attentive_reference, from_scratch, pretrained, reference_weights

SOURCES, TARGETS = [[5, 6, 7, 1], [8, 1]], [[9, 1], [4, 5, 6, 1]]


def pairwise(vectors):
    """Dis for each token, from [tokens, heads, size], as the mean over all pairs of heads."""
    return -(vectors @ vectors.transpose(1, 2)).mean((1, 2))


def reference_disagreement(folder, sources, targets):
    """Mean Dis by (site, layer, term), from transformers' model on one pair at a time."""
    model, found = attentive_reference(folder), defaultdict(list)

    def keep(key, states):
        heads = states[0].view(states.size(1), model.config.num_heads, -1)
        found[key].append(pairwise(F.normalize(heads, dim=-1)))

    def watch(site, layer, attention):
        attention.v.register_forward_hook(lambda *call: keep((site, layer, "subspace"), call[2]))
        attention.o.register_forward_hook(lambda *call: keep((site, layer, "output"), call[1][0]))

    for layer, (encoder, decoder) in enumerate(zip(model.encoder.block, model.decoder.block)):
        watch("encoder", layer, encoder.layer[0].SelfAttention)
        watch("decoder", layer, decoder.layer[0].SelfAttention)
        watch("cross", layer, decoder.layer[1].EncDecAttention)
    for source, target in zip(sources, targets):
        for site, layers in reference_weights(model, source, target).items():
            for layer, weights in enumerate(layers):
                found[site, layer, "position"].append(pairwise(weights.transpose(0, 1)))
    return {key: float(torch.cat(values).mean()) for key, values in found.items()}


@pytest.mark.parametrize("batch_size", [1, 4])
def test_scores_follow_the_pairwise_definition_whatever_the_batch(tiny_checkpoint, batch_size):
    module, sources, targets = pretrained(tiny_checkpoint)
    diversity = head_diversity(module.train(), sources, targets, batch_size)
    expected = reference_disagreement(tiny_checkpoint, sources, targets)
    assert len(expected) == 3 * 2 * 3

    def score(*parts):
        chosen = [dis for key, dis in expected.items() if set(parts) <= set(key)]
        return pytest.approx(math.exp(sum(chosen) / len(chosen)), abs=1e-5)

    for site, layer, term in expected:
        assert diversity.layers[site][layer][term] == score(site, layer, term)
        assert diversity.sites[site][term] == score(site, term)
        assert diversity.overall[term] == score(term)


def test_one_head_has_the_lowest_cosine_scores():
    overall = head_diversity(from_scratch(num_attention_heads=1), SOURCES, TARGETS).overall
    assert [overall["subspace"], overall["output"]] == pytest.approx([0.367879] * 2, abs=1e-5)


def test_there_is_no_position_score_without_a_softmax():
    diversity = head_diversity(from_scratch(encoder_attention="gaussian"), SOURCES, TARGETS)
    assert [layer["position"] for layer in diversity.layers["encoder"]] == [None, None]
    assert diversity.sites["encoder"]["position"] is diversity.overall["position"] is None
    assert 1 / math.e < diversity.sites["cross"]["position"] < 1

    panels = {
        axes.get_title(): axes.lines[0].get_ydata() for axes in diversity_figure(diversity).axes
    }
    assert all(map(math.isnan, panels["position"]))
    assert list(panels["output"]) == [layer["output"] for layer in diversity.layers["encoder"]]


@pytest.mark.parametrize("sources, targets", [([], []), (SOURCES, TARGETS[:1])])
def test_sources_need_a_target_each(sources, targets):
    with pytest.raises(InputError, match="one target for each"):
        head_diversity(from_scratch(), sources, targets)
