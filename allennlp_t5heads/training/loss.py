"""The output projection and the cross-entropy together, so that the full logits never exist."""

from typing import Any, Iterator, Optional, Tuple

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allennlp_t5heads.compat.kernels import autocast_dtype, on_cpu
from allennlp_t5heads.layers.linear import Linear, is_plain, narrowed, product
from allennlp_t5heads.layers.precision import wide_type, without_autocast

_CHUNK_LOGITS = 1 << 26  # 268 MB of float32, which is not held when memory peaks
_MAX_CHUNK_ROWS = 256
_OTHERS = 32  # Beside a shortlist, one token in so many is scored.


def row_chunks(rows: int, vocabulary: int) -> Iterator[slice]:
    """Slices with few enough rows for their logits to be small."""
    size = _MAX_CHUNK_ROWS
    while size > 1 and size * vocabulary > _CHUNK_LOGITS:
        size //= 2
    return (slice(start, start + size) for start in range(0, rows, size))


def cross_entropy(
    hidden: Tensor,
    output_layer: nn.Module,
    labels: Tensor,
    smoothing: float = 0,
    scale: float = 1,
    shortlist: Optional[Tensor] = None,
) -> Tuple[Tensor, Tensor]:
    """`scale` × the summed loss of the logits `output_layer(hidden)`, for `hidden` [tokens, D].

    Also returns each token's negative log-probability, without smoothing or a gradient. With a
    `shortlist` of ids, a plain layer scores only those, the labels, and a random few of the others,
    so that none of these can grow likely unseen.
    """
    if not is_plain(output_layer, Linear) or output_layer.bias is not None:
        logits = output_layer(hidden).to(hidden.dtype)
        loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        return loss * scale, F.cross_entropy(logits.detach(), labels, reduction="none")
    weight = output_layer.weight
    if shortlist is not None:
        others = torch.randint(len(weight), [len(weight) // _OTHERS], device=labels.device)
        scored, places = torch.cat([labels, shortlist, others]).unique(return_inverse=True)
        weight, labels = weight.index_select(0, scored), places[: len(labels)]
    dtype = autocast_dtype(hidden.device) or wide_type(weight.dtype)
    with without_autocast(hidden.device):
        return _CrossEntropy.apply(
            hidden, weight, labels, smoothing, scale, dtype, torch.is_grad_enabled()
        )


def _large_zeros(like: Tensor) -> Tensor:
    """numpy asks Linux for huge pages, which spares mT5 125,000 page faults a step."""
    if not on_cpu(like) or like.dtype != torch.float32:
        return torch.zeros_like(like)
    return torch.from_numpy(numpy.empty(like.shape, dtype=numpy.float32)).zero_()


class _CrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its probabilities are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        smoothing: float,
        scale: float,
        dtype: torch.dtype,
        with_gradients: bool,
    ) -> Tuple[Tensor, Tensor]:
        vocabulary = len(weight)
        grad_hidden = grad_weight = None
        if with_gradients and ctx.needs_input_grad[0]:
            grad_hidden = torch.empty_like(hidden)
        if with_gradients and ctx.needs_input_grad[1]:
            grad_weight = _large_zeros(weight)
        # One that is held in bfloat16 stays so, and `product` widens it in blocks.
        narrow_weight = weight if weight.dtype == torch.bfloat16 else weight.to(dtype)
        surprisals = weight.new_empty(len(hidden), dtype=wide_type(weight.dtype))
        uniform_loss = surprisals.new_zeros(())
        for rows in row_chunks(len(hidden), vocabulary):
            inputs, gold = narrowed(hidden[rows], dtype), labels[rows].unsqueeze(1)
            # Shape: [rows, vocabulary]
            scores = product(inputs, narrow_weight)[: len(gold)].to(surprisals.dtype)
            torch.log_softmax(scores, 1, out=scores)
            surprisals[rows] = -scores.gather(1, gold).squeeze(1)
            if smoothing:
                uniform_loss -= scores.sum() / vocabulary
            if grad_hidden is None and grad_weight is None:
                continue
            # The floor keeps denormal numbers, which are slow to multiply, out of the products.
            errors = scores.clamp_(min=-60).exp_()
            if smoothing:
                errors -= smoothing / vocabulary
            errors.scatter_add_(1, gold, errors.new_full(gold.shape, smoothing - 1))
            errors = narrowed(errors, dtype)
            if grad_hidden is not None:
                grad_hidden[rows] = product(errors, narrow_weight.t())[: len(gold)]
            if grad_weight is not None and dtype == weight.dtype:
                grad_weight.addmm_(errors.t(), inputs, alpha=scale)
            elif grad_weight is not None:
                grad_weight.add_(errors.t() @ inputs, alpha=scale)
            del scores, errors  # before the next chunk's are allocated
        if grad_hidden is not None:
            grad_hidden *= scale
        ctx.save_for_backward(grad_hidden, grad_weight)
        ctx.mark_non_differentiable(surprisals)
        return ((1 - smoothing) * surprisals.sum() + smoothing * uniform_loss) * scale, surprisals

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Tuple[Optional[Tensor], ...]:  # type: ignore[override]
        gradients = ctx.saved_tensors
        # A CPU spares the multiplication by 1. Elsewhere, asking would cost more.
        if not on_cpu(grad) or grad != 1:
            gradients = tuple(None if stored is None else stored * grad for stored in gradients)
        return (*gradients, None, None, None, None, None)
