"""From the decoder's hidden states to the next tokens."""

from typing import Optional, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.attention.products import Products
from allennlp_t5heads.decoding.top_tokens import top
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder


class OutputLayer:
    def __init__(self, module: EncoderDecoder, products: Products) -> None:
        self.module = module
        self.products = products

    def scored(
        self, hidden: Tensor, count: int, too_short: Optional[Tensor]
    ) -> Tuple[Tensor, Tensor]:
        scores = self.module.logits(hidden, self.products)
        torch.log_softmax(scores, 1, out=scores)
        if too_short is not None:
            scores[:, self.module.geometry.eos_token_id].masked_fill_(too_short, -torch.inf)
        return top(scores, count)
