"""A batch's loss: cross-entropy on real tokens, with the options that change training."""

from typing import NamedTuple, Optional, Tuple

import torch
import torch.distributed as dist
from allennlp.common.util import is_distributed
from torch import Tensor, nn

from allennlp_t5heads.compat.kernels import autocast_dtype
from allennlp_t5heads.compat.sharding import local_part
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import Tokens
from allennlp_t5heads.layers.precision import multiplying_in
from allennlp_t5heads.modules.block import add_penalties
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.training.disagreement import Disagreement
from allennlp_t5heads.training.lockstep import split_output_of
from allennlp_t5heads.training.loss import cross_entropy
from allennlp_t5heads.training.scheduled_sampling import ScheduledSampling


class Losses(NamedTuple):
    total: Tensor  # what training minimises
    cross_entropy: Tensor  # its first part, with smoothing
    disagreement: Optional[Tensor]
    surprisals: Tensor  # [B, n]: each label's negative log-probability, and 0 at padding


class Objective(nn.Module):
    def __init__(
        self,
        precision: str = "float32",
        label_smoothing: float = 0.0,
        disagreement: Optional[Disagreement] = None,
        scheduled_sampling: Optional[ScheduledSampling] = None,
    ) -> None:
        super().__init__()
        if not 0 <= label_smoothing < 1:
            raise InputError(
                f"label_smoothing is {label_smoothing}, but must be at least 0 and below 1."
            )
        self.precision = precision
        self.label_smoothing = label_smoothing
        self.disagreement = disagreement
        self.scheduled_sampling = scheduled_sampling
        self.shortlist: Optional[Tensor] = None  # for `cross_entropy`, in training alone

    def forward(
        self,
        module: EncoderDecoder,
        source: Tokens,
        target: Tokens,
        counts: bool = True,
        optimizer_steps: int = 0,
    ) -> Losses:
        """A batch that does not count has a loss of 0. It keeps a rank in step with the others."""
        source_tokens, target_tokens = self._token_counts(source, target, counts)
        probe = mixer = None
        if self.training and self.disagreement is not None:
            probe = self.disagreement.probe(module, source_tokens, target_tokens)
        inputs = module.shift_right(target.ids)
        with multiplying_in(self.precision, module.device, module.held_precision):
            encoded = module.encode(*source, probe)
            if self.training and self.scheduled_sampling is not None:
                keep = self.scheduled_sampling.gold_probability(optimizer_steps)
                if keep < 1:
                    with torch.no_grad():
                        first_pass = module.decode(inputs, target.mask, encoded)
                    mixer = self.scheduled_sampling.mixer(module, first_pass, keep)
            decoded = module.decode(inputs, target.mask, encoded, probe, alter_inputs=mixer)
            hidden, labels = module.scale_output(decoded.hidden), decoded.layout.pack(target.ids)
            settings = self.label_smoothing, counts / target_tokens
            if split_output := split_output_of(module):
                entropy, surprisals = split_output.cross_entropy(hidden, labels, *settings)
            else:
                shortlist = self.shortlist if self.training else None
                entropy, surprisals = cross_entropy(
                    hidden, module.lm_head, labels, *settings, shortlist
                )
        total, penalty = entropy, add_penalties(encoded.penalty, decoded.penalty)
        if penalty is not None and self.disagreement is not None:
            total = entropy - self.disagreement.weight * counts * penalty
        return Losses(total, entropy, penalty, decoded.layout.pad(surprisals))

    def _token_counts(self, source: Tokens, target: Tokens, counts: bool) -> Tuple[float, float]:
        """What to divide sums by. Gradients are averaged over ranks, so it is the ranks' mean."""
        tokens = torch.stack([source.mask.sum(), target.mask.sum()]) * counts
        ranks = 1
        if self.training and is_distributed():
            dist.all_reduce(tokens)
            ranks = dist.get_world_size()
        source_tokens, target_tokens = tokens.clamp(min=1).tolist()
        return source_tokens / ranks, target_tokens / ranks


def explain_bad_loss(module: EncoderDecoder, loss: float) -> InputError:
    """The error for a loss that is not finite, with its likeliest cause."""
    weights = module.named_parameters()  # Other processes are not here to lend their shares.
    broken = [name for name, weight in weights if not local_part(weight).isfinite().all()]
    if autocast_dtype(module.device) == torch.float16:
        cause = (
            "trainer.use_amp computes in float16, in which T5's activations overflow. Remove it, "
            'and set model.precision to "bfloat16" instead.'
        )
    elif broken:
        cause = (
            f"Weights such as {broken[0]} are not finite. If training made them so, lower the "
            "learning rate or set trainer.grad_norm; if not, the checkpoint is damaged."
        )
    else:
        cause = (
            "The activations overflowed, most likely because the learning rate is too high. "
            "Lower it, or set trainer.grad_norm."
        )
    return InputError(f"The loss is {loss}, which is not finite. {cause}")
