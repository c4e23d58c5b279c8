"""From the decoder's hidden states to the next tokens. Most of mT5's arithmetic is here."""

from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.decoding.int8 import Int8Matrix
from allennlp_t5heads.decoding.packing import is_plain, state_of
from allennlp_t5heads.decoding.precision import has_int8
from allennlp_t5heads.decoding.top_tokens import group_columns, group_maxima, top
from allennlp_t5heads.layers.linear import Products
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

_ROTATION_BLOCK = 128
_SMALLEST_SCREENED = 1 << 22  # weights; a smaller layer is quick as it is
_STEPS_BEFORE_SCREENING = 32  # by then, full products have cost what the int8 copy does
_FLOAT32_SLACK = 1e-4  # of ‖hidden‖ · ‖weight row‖, for the rounding of float32 itself
_SPARE_CANDIDATES = 4


class OutputLayer:
    """`too_short` marks the rows that may not end yet."""

    def __init__(self, module: EncoderDecoder, products: Products, approximate: bool) -> None:
        self.module = module
        self.products = products
        self.approximate = approximate  # whether log-probabilities may rest on int8 logits
        self._int8: Optional[Int8Matrix] = None
        self._int8_state: List[Any] = []
        self._unscreened_steps = 0

    def forget_changed(self) -> None:
        if self._int8 is not None and self._int8_state != state_of([self.module.lm_head]):
            self._int8, self._unscreened_steps = None, 0

    def scored(
        self, hidden: Tensor, count: int, too_short: Optional[Tensor]
    ) -> Tuple[Tensor, Tensor]:
        """The `count` likeliest tokens of each row: their log-probabilities, and their ids."""
        matrix = self._screen() if self.approximate else None
        if matrix is None:
            scores = self.module.logits(hidden, self.products)
            torch.log_softmax(scores, 1, out=scores)
            return top(self._forbid_end(scores, too_short), count)
        # The leading tokens are rescored in float32. Only the tail's share stays approximate.
        hidden = self.module.scale_output(hidden)
        scores = matrix(hidden)
        leaders = top(scores, min(count + _SPARE_CANDIDATES, scores.size(1)))[1]
        torch.log_softmax(scores.scatter_(1, leaders, self._exact(hidden, leaders)), 1, out=scores)
        best, places = self._forbid_end(scores, too_short).gather(1, leaders).topk(count)
        return best, leaders.gather(1, places)

    def unscored(
        self, hidden: Tensor, count: int, too_short: Optional[Tensor]
    ) -> Tuple[Tensor, Tensor]:
        """`scored` for a count of 1, with zeros for log-probabilities."""
        self._unscreened_steps += self._int8 is None
        is_worthwhile = self.approximate or self._unscreened_steps > _STEPS_BEFORE_SCREENING
        matrix = self._screen() if is_worthwhile else None
        if matrix is None:
            logits = self._forbid_end(self.module.logits(hidden, self.products), too_short)
            tokens = top(logits, 1)[1]
        elif self.approximate:
            hidden = self.module.scale_output(hidden)
            rough = self._forbid_end(matrix.unscaled(hidden)[0], too_short)
            leaders = top(rough, 1 + _SPARE_CANDIDATES)[1]
            tokens = leaders.gather(1, self._exact(hidden, leaders).argmax(1, keepdim=True))
        else:
            tokens = self._screened_argmax(matrix, self.module.scale_output(hidden), too_short)
        return hidden.new_zeros(len(hidden), 1), tokens

    def _exact(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """The float32 logits of each row's own `tokens`."""
        return (self.module.lm_head.weight[tokens] * hidden.unsqueeze(1)).sum(2)

    def _screen(self) -> Optional[Int8Matrix]:
        layer = self.module.lm_head
        if self._int8 is None and layer.weight.numel() >= _SMALLEST_SCREENED:
            suits = layer.weight.dtype == torch.float32 and has_int8(layer.weight.device)
            if suits and is_plain(layer):
                matrix = self._int8 = Int8Matrix(layer.weight, _ROTATION_BLOCK)
                self._int8_state = state_of([layer])
                per_length = matrix.errors + _FLOAT32_SLACK * matrix.norms
                self._token_bounds = torch.stack([per_length, matrix.norms])
                self._group_bounds = group_maxima(self._token_bounds)
        return self._int8

    def _screened_argmax(
        self, matrix: Int8Matrix, hidden: Tensor, too_short: Optional[Tensor]
    ) -> Tensor:
        """Rescore in float32 every token that the int8 logits cannot rule out.

        With ĥ and ŵ rounded, |h·w − ĥ·ŵ| ≤ ‖h‖ ‖w − ŵ‖ + ‖h − ĥ‖ ‖ŵ‖ by Cauchy–Schwarz. A token
        whose int8 logit plus this bound is below some token's true logit is not the best.
        """
        weight = self.module.lm_head.weight
        rough, peaks, moved = matrix.unscaled(hidden)  # All below is in units of these peaks.
        maxima = group_maxima(self._forbid_end(rough, too_short))
        columns = group_columns(maxima.argmax(1), len(weight))
        favourites = columns.gather(1, rough.gather(1, columns).argmax(1, keepdim=True))
        floors = self._exact(hidden, favourites) / peaks
        factors = torch.cat([hidden.norm(dim=1, keepdim=True) / peaks, moved], dim=1)

        rows, groups = (maxima.addmm_(factors, self._group_bounds) >= floors).nonzero().unbind(1)
        columns = group_columns(groups, len(weight))
        ceilings = rough.take(columns + len(weight) * rows.unsqueeze(1))
        for factor, bounds in zip(factors[rows].split(1, dim=1), self._token_bounds):
            ceilings.addcmul_(factor, bounds.take(columns))
        contenders = torch.cat([columns[ceilings >= floors[rows]], favourites.squeeze(1)]).unique()
        exact = hidden @ weight[contenders].t()
        if too_short is not None:
            is_end = contenders == self.module.geometry.eos_token_id
            exact.masked_fill_(too_short.unsqueeze(1) & is_end, -torch.inf)
        return contenders[exact.argmax(1, keepdim=True)]

    def _forbid_end(self, scores: Tensor, too_short: Optional[Tensor]) -> Tensor:
        if too_short is not None:
            scores[:, self.module.geometry.eos_token_id].masked_fill_(too_short, -torch.inf)
        return scores
