"""Greedy decoding for a fixed number of steps, as the measure of exposure bias needs it."""

import torch
from torch import Tensor

from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.modules.stack import StackOutput
from allennlp_t5heads.modules.stepping import Stepper


@torch.no_grad()
def free_run(module: EncoderDecoder, source: StackOutput, steps: int) -> Tensor:
    """The likeliest token [B, steps] at each step. The end token is a token like any other."""
    stepper = Stepper(module.decoder, source)
    tokens = [torch.full_like(stepper.steps, module.geometry.decoder_start_token_id).unsqueeze(1)]
    for _ in range(steps):
        tokens.append(module.logits(stepper.step(tokens[-1])).argmax(1, keepdim=True))
    return torch.cat(tokens, dim=1)[:, 1:]
