"""Whichever kernel a processor gets, a product and its gradients are those of `F.linear`."""

import pytest
import torch
import torch.nn.functional as F

from allennlp_t5heads.compat import kernels
from allennlp_t5heads.layers.linear import linear

pytestmark = pytest.mark.classic


@pytest.mark.parametrize("is_intel", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("count", [1, 5, 64, 65, 131])
def test_every_route_gives_the_same_product(count, has_bias, is_intel, monkeypatch):
    monkeypatch.setattr(kernels, "_IS_INTEL", is_intel)
    torch.manual_seed(0)
    shapes = [(count, 300), (500, 300), *([(500,)] if has_bias else [])]
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    upstream = torch.randn(count, 500)

    def result_and_gradients(multiply):
        result = multiply(*operands)
        return result, *torch.autograd.grad(result, operands, upstream)

    for ours, expected in zip(result_and_gradients(linear), result_and_gradients(F.linear)):
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3)
