"""From the decoder's hidden states to logits or the best token. Most of mT5's work is here."""

from functools import cached_property
from typing import Callable, Tuple

import torch
from torch import Tensor, nn

from allennlp_t5heads.compat import kernels
from allennlp_t5heads.compat.serialization import release_file_pages
from allennlp_t5heads.decoding.int8 import Int8Matrix
from allennlp_t5heads.decoding.packing import is_packable, packed, weights_of
from allennlp_t5heads.decoding.top_tokens import group_columns, group_maxima, top
from allennlp_t5heads.layers.precision import has_int8

Forbid = Callable[[Tensor], Tensor]  # sets some entries of [rows, vocabulary] to −∞, in place

_ROTATION_BLOCK = 128
_SMALLEST_SCREENED = 1 << 22  # weights; a smaller layer is quick as it is
_LARGEST_PACKED = 1 << 25  # weights; a float32 copy of mT5's would take 500 MB
_STEPS_BEFORE_SCREENING = 32  # by then, full products have cost what making the int8 copy does
_FLOAT32_SLACK = 1e-4  # of ‖hidden‖ · ‖weight row‖, for the rounding of float32 itself
_RESCORED = 8  # leading tokens, whose int8 logits give way to float32 ones


class OutputLayer:
    """Makes each copy of the weights when a search first needs it."""

    def __init__(self, layer: nn.Module, scale: float, precision: str) -> None:
        self.layer, self.scale, self.precision = layer, scale, precision
        self._is_packable, self._can_screen = is_packable(layer), False
        if self._is_packable:
            self._weight, bias = weights_of(layer)
            is_large = self._weight.numel() >= _SMALLEST_SCREENED
            is_usual = bias is None and self._weight.dtype == torch.float32
            self._can_screen = is_large and is_usual and has_int8(self._weight.device)
        self._greedy_steps = 0

    def logits(self, hidden: Tensor) -> Tensor:
        """From [rows, D] to [rows, vocabulary]."""
        hidden = self._scaled(hidden)
        if self.precision != "int8" or not self._can_screen:
            return self._multiply(hidden)
        logits = self._screen.matrix(hidden)
        leaders = top(logits, _RESCORED)[1]
        return logits.scatter_(1, leaders, self._screen.exact(hidden, leaders))

    def best(self, hidden: Tensor, forbid: Forbid) -> Tuple[Tensor, Tensor]:
        """Each row's likeliest token [rows, 1], after a number that is finite if it has one."""
        self._greedy_steps += 1
        hidden = self._scaled(hidden)
        if self._can_screen and self.precision == "int8":
            rough, leaders = top(forbid(self._screen.matrix.unscaled(hidden)), _RESCORED)
            exact = self._screen.exact(hidden, leaders).masked_fill_(rough.isinf(), -torch.inf)
            best, places = exact.max(1, keepdim=True)
            return best, leaders.gather(1, places)
        if self._can_screen and self._greedy_steps > _STEPS_BEFORE_SCREENING:
            return self._screen.best(hidden, forbid)
        return top(forbid(self._call(hidden) if self._can_screen else self._multiply(hidden)), 1)

    def _scaled(self, hidden: Tensor) -> Tensor:
        return hidden if self.scale == 1 else hidden * self.scale

    def _call(self, hidden: Tensor) -> Tensor:
        logits = self.layer(hidden)
        # The search writes into the logits, and a hook may have kept them.
        return logits if self._is_packable else logits.clone()

    @cached_property
    def _multiply(self) -> kernels.Product:
        if self._is_packable and self.precision == "bfloat16":
            return packed([self.layer], "bfloat16")
        if self._is_packable and self._weight.numel() <= _LARGEST_PACKED:
            return packed([self.layer], "float32")
        return self._call

    @cached_property
    def _screen(self) -> "Screen":
        return Screen(self._weight)


class Screen:
    """Finds the float32 argmax from int8 logits, by rescoring every token that they leave open.

    With ĥ and ŵ rounded, |h·w − ĥ·ŵ| ≤ ‖h‖ ‖w − ŵ‖ + ‖h − ĥ‖ ‖ŵ‖ by Cauchy–Schwarz. A token whose
    int8 logit plus this bound is below another token's true logit is not the best.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.matrix = matrix = Int8Matrix(weight, _ROTATION_BLOCK)
        release_file_pages(weight)  # Only the rows of likely tokens are read again.
        # Shapes: [2, vocabulary] and [2, groups], the factors of ‖h‖ and of ‖h − ĥ‖
        self._bounds = torch.stack([matrix.errors + _FLOAT32_SLACK * matrix.norms, matrix.norms])
        self._group_bounds = group_maxima(self._bounds)

    def exact(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """The float32 logits of each row's own `tokens` [rows, n]."""
        return (self.weight[tokens] * hidden.unsqueeze(1)).sum(2)

    def best(self, hidden: Tensor, forbid: Forbid) -> Tuple[Tensor, Tensor]:
        vocabulary = len(self.weight)
        rough, peaks, moved = self.matrix.with_errors(hidden)  # All below is in units of peaks.
        maxima = group_maxima(forbid(rough))  # Shape: [rows, groups]
        columns = group_columns(maxima.argmax(1), vocabulary)
        favourites = columns.gather(1, rough.gather(1, columns).argmax(1, keepdim=True))
        floors = self.exact(hidden, favourites) / peaks  # Shape: [rows, 1]
        factors = torch.cat([hidden.norm(dim=1, keepdim=True) / peaks, moved], dim=1)

        # First whole groups of tokens are ruled out, and then the tokens of the rest.
        rows, groups = (maxima.addmm_(factors, self._group_bounds) >= floors).nonzero().unbind(1)
        columns = group_columns(groups, vocabulary)  # Shape: [open groups, group size]
        ceilings = rough.take(columns + vocabulary * rows.unsqueeze(1))
        for factor, bounds in zip(factors[rows].split(1, dim=1), self._bounds):
            ceilings.addcmul_(factor, bounds.take(columns))
        contenders = torch.cat([columns[ceilings >= floors[rows]], favourites.squeeze(1)]).unique()
        exact = hidden @ self.weight[contenders].t()  # Shape: [rows, contenders]
        best, places = exact.masked_fill_(rough[:, contenders].isinf(), -torch.inf).max(1, True)
        return best, contenders[places]
