"""What a sharded model's processes do together: taking turns, and using tables that stay split.

A token table is far larger than a block, so it is never gathered. Each process answers every
process's tokens from its own rows of the table, and sends the answers back.
"""

from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from allennlp_t5heads.layers.linear import linear
from allennlp_t5heads.layers.precision import multiplying_in
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.training.loss import row_chunks

Counts = List[int]  # the tokens that each process brings


def rows_of(rank: int, size: int) -> slice:
    """A process's share of a tensor's `size` rows, as `fully_shard` cuts them. It may be empty."""
    share = -(-size // dist.get_world_size())
    return slice(min(rank * share, size), min((rank + 1) * share, size))


class Lockstep:
    """Every layer needs every process, but their searches differ in sources and steps.

    So before a layer runs, each says which one it wants. All run the earliest of those: a process
    that wants another only lends its share of the weights, and asks again.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._lenders: Dict[Any, Callable[[Counts], object]] = {}

    def add(self, layer: Any, lend: Callable[[Counts], object]) -> None:
        self._lenders[layer] = lend

    def add_block(self, block: Any) -> None:
        """A training pass needs no turns, since all processes make the same calls."""

        def gather(*_: Any) -> None:
            if not torch.is_grad_enabled():
                self.wait_for(block)
                with _outside_inference():
                    block.unshard()

        self.add(block, lambda _: (block.unshard(), block.reshard()))
        block.register_forward_pre_hook(gather, prepend=True)

    def wait_for(self, layer: Any = None, tokens: int = 0) -> Counts:
        """Lend until it is this layer's turn. With no layer, until no process wants one."""
        layers = [*self._lenders, None]
        with _outside_inference(), torch.no_grad():
            own = torch.tensor([layers.index(layer), tokens], device=self.device)
            everyones = [torch.empty_like(own) for _ in range(dist.get_world_size())]
            while True:
                dist.all_gather(everyones, own)
                wishes = torch.stack(everyones).tolist()
                turn = min(wishes)[0]
                counts = [count if wish == turn else 0 for wish, count in wishes]
                if layers[turn] is layer:
                    return counts
                self._lenders[layers[turn]](counts)


@contextmanager
def _outside_inference() -> Iterator[None]:
    """Neither gloo's threads nor a later training step may write to a search's own tensors."""
    with_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


class _Exchange(torch.autograd.Function):
    """Sends `sent[r]` rows to process r, and receives `received[r]` from it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: Counts, received: Counts) -> Tensor:
        ctx.way_back = received, sent
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tuple[Tensor, None, None]:  # type: ignore[override]
        return _Exchange.apply(grad, *ctx.way_back), None, None


def _ask_all(answer: Callable[..., Tensor], counts: Counts, *inputs: Tensor) -> Tensor:
    """Each process's `answer` to this one's `inputs` [tokens, ...], as [processes, tokens, ...]."""
    own = [len(inputs[0])] * len(counts)
    everyones = [_Exchange.apply(torch.cat([each] * len(own)), own, counts) for each in inputs]
    answers = _Exchange.apply(answer(*everyones), counts, own)
    return answers.view(len(own), own[0], *answers.shape[1:])


class _SplitTable:
    """Stands in for the `forward` of a layer whose weight [vocabulary, D] is split by rows."""

    def __init__(self, layer: Any, lockstep: Lockstep, no_tokens: Tensor) -> None:
        self.lockstep, self._weight = lockstep, layer.weight
        self._rows = rows_of(dist.get_rank(), len(self._weight))
        self._no_tokens = no_tokens.to(lockstep.device)
        lockstep.add(self, partial(self._run, self._no_tokens))

    def __call__(self, inputs: Tensor) -> Tensor:
        leading = inputs.shape[: inputs.dim() + 1 - self._no_tokens.dim()]
        tokens = inputs.flatten(0, len(leading) - 1).to(self._no_tokens.dtype)
        # With gradients, no process merely lends: all must take the same way back.
        counts = self.lockstep.wait_for(None if torch.is_grad_enabled() else self, len(tokens))
        with _outside_inference():
            result = self._run(tokens, counts)
        return result if len(leading) == 1 else result.unflatten(0, leading)

    def _run(self, tokens: Tensor, counts: Counts) -> Tensor:
        raise NotImplementedError

    def _share(self) -> Tensor:
        """Its gradient is a sum over the processes, where the blocks' are means."""
        share = self._weight.to_local()
        if share.requires_grad and torch.is_grad_enabled():
            share.register_hook(lambda grad: grad.div_(dist.get_world_size()))
        return share

    def _places(self, ids: Tensor) -> Tuple[Tensor, Tensor]:
        """Where the ids are in this process's share, and which of them are there at all."""
        is_here = (ids >= self._rows.start) & (ids < self._rows.stop)
        return (ids - self._rows.start) * is_here, is_here


class SplitEmbeddings(_SplitTable):
    def __init__(self, layer: nn.Module, lockstep: Lockstep) -> None:
        super().__init__(layer, lockstep, torch.empty(0, dtype=torch.long))

    def _run(self, tokens: Tensor, counts: Counts) -> Tensor:
        def look_up(ids: Tensor) -> Tensor:
            places, is_here = self._places(ids)
            return F.embedding(places, self._share()).float() * is_here.unsqueeze(1)

        return _ask_all(look_up, counts, tokens).sum(0)


class SplitOutput(_SplitTable):
    def __init__(self, layer: Any, lockstep: Lockstep, precision: str, held: str) -> None:
        super().__init__(layer, lockstep, torch.empty(0, layer.weight.size(1)))
        self._multiplying = partial(multiplying_in, precision, lockstep.device, held)

    def _logits(self, hidden: Tensor, share: Tensor) -> Tensor:
        with self._multiplying():
            return linear(hidden, share).float()

    def _run(self, tokens: Tensor, counts: Counts) -> Tensor:
        vocabulary = len(self._weight)

        def padded_logits(hidden: Tensor) -> Tensor:
            logits = self._logits(hidden, self._share())
            return F.pad(logits, (0, rows_of(0, vocabulary).stop - logits.size(1)))

        return torch.cat(_ask_all(padded_logits, counts, tokens).unbind(), 1)[:, :vocabulary]

    def cross_entropy(
        self, hidden: Tensor, labels: Tensor, smoothing: float, scale: float
    ) -> Tuple[Tensor, Tensor]:
        """As in loss.py, from three numbers that each process finds for each token."""

        def summary(hidden: Tensor, labels: Tensor, share: Tensor) -> Tensor:
            logits, (places, is_here) = self._logits(hidden, share), self._places(labels)
            gold = logits.gather(1, places.unsqueeze(1)).squeeze(1) * is_here
            return torch.stack([logits.logsumexp(1), gold, logits.sum(1)], 1)

        def summaries(hidden: Tensor, labels: Tensor) -> Tensor:
            share = self._share()
            recomputed = partial(checkpoint, summary, use_reentrant=False, preserve_rng_state=False)
            chunks = row_chunks(len(hidden), len(share))
            return torch.cat([recomputed(hidden[rows], labels[rows], share) for rows in chunks])

        counts = self.lockstep.wait_for(None, len(hidden))
        # Shapes: [processes, tokens]. In float64, which no precision rounds for the backward pass.
        normalisers, gold, sums = _ask_all(summaries, counts, hidden, labels).double().unbind(2)
        normaliser = normalisers.logsumexp(0)
        surprisals = normaliser - gold.sum(0)
        uniform = normaliser - sums.sum(0) / len(self._weight)
        loss = surprisals.lerp(uniform, smoothing).sum() * scale
        return loss.float(), surprisals.detach().float()


def split_output_of(module: EncoderDecoder) -> Optional[SplitOutput]:
    """None unless the module is sharded."""
    forward = module.lm_head.forward
    return forward if isinstance(forward, SplitOutput) else None


def wait_for_all_searches(module: EncoderDecoder) -> None:
    """This must come between a search and anything else that the processes do together."""
    if output := split_output_of(module):
        output.lockstep.wait_for()
