"""Whichever kernel a processor gets, a product and its gradients are those of `F.linear`."""

import pytest
import torch
import torch.nn.functional as F

from allennlp_t5heads.compat import kernels
from allennlp_t5heads.layers.linear import Linear

HAS_ONEDNN = torch.__version__ >= "2" and torch.backends.mkldnn.is_available()


@pytest.mark.parametrize("onednn_leads", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("count", [1, 5, 64, 65, 131])
def test_every_route_gives_the_same_product(count, has_bias, onednn_leads, monkeypatch):
    monkeypatch.setattr(kernels, "_ONEDNN_LEADS_ON_MANY_ROWS", onednn_leads)
    assert kernels.prefers_onednn(torch.zeros(500, 300)) == HAS_ONEDNN
    calls, product = [], kernels._onednn_product
    monkeypatch.setattr(kernels, "_onednn_product", lambda *args: calls.append(1) or product(*args))
    torch.manual_seed(0)
    layer, rows = Linear(300, 500, has_bias), torch.randn(count, 300, requires_grad=True)
    operands, upstream = [rows, *layer.parameters()], torch.randn(count, 500)
    ours, expected = (
        (result, *torch.autograd.grad(result, operands, upstream))
        for result in (layer(rows), F.linear(*operands))
    )
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3)
    forward, backward = onednn_leads or (count <= 64 and not has_bias), onednn_leads
    assert len(calls) == HAS_ONEDNN * (forward + backward)


@pytest.mark.skipif(not HAS_ONEDNN, reason="torch's own product is then transformers' too")
def test_a_sum_over_the_vocabulary_keeps_its_small_terms(monkeypatch):
    """As in a loss's gradient: the gold token's term, and then many that are each below its ulp."""
    monkeypatch.setattr(kernels, "_ONEDNN_LEADS_ON_MANY_ROWS", True)
    errors = torch.full((70, 32128), 2.0**-25)
    errors[:, 0] = 1
    found = kernels.product(errors, torch.ones(32128, 64).t())
    assert found.min() - 1 == pytest.approx(32127 * 2.0**-25, rel=0.1)
