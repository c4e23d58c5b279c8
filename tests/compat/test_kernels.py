"""Whichever kernel a processor gets, a product and its gradients are those of `F.linear`."""

import pytest
import torch
import torch.nn.functional as F

from allennlp_t5heads.compat import kernels
from allennlp_t5heads.layers.linear import Linear


@pytest.mark.parametrize("onednn_leads", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("count", [1, 5, 64, 65, 131])
def test_every_route_gives_the_same_product(count, has_bias, onednn_leads, monkeypatch):
    monkeypatch.setattr(kernels, "_ONEDNN_LEADS_ON_MANY_ROWS", onednn_leads)
    torch.manual_seed(0)
    layer, rows = Linear(300, 500, has_bias), torch.randn(count, 300, requires_grad=True)
    operands, upstream = [rows, *layer.parameters()], torch.randn(count, 500)
    ours, expected = (
        (result, *torch.autograd.grad(result, operands, upstream))
        for result in (layer(rows), F.linear(*operands))
    )
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3)
