"""Some sentences in the middle of their search. Greedy search and sampling have one beam each."""

from typing import List, NamedTuple, Optional, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from allennlp_t5heads.decoding.jobs import Job
from allennlp_t5heads.decoding.stepper import Stepper
from allennlp_t5heads.layers.layout import Layout

IMPOSSIBLE = -1e30  # AllenNLP's constraints mark a token with the lowest float, and ours with −∞


class Offers(NamedTuple):
    """The continuations of each row that ran, all [rows, offers]."""

    tokens: Tensor
    gains: Tensor  # what each adds to the total that ranks beams
    log_probs: Tensor


class Beams:
    """As in AllenNLP, a beam that has ended keeps its place for as long as its total earns it."""

    def __init__(self, stepper: Stepper, jobs: List[Job], start: int, end: int) -> None:
        self.stepper, self.jobs, self.end = stepper, jobs, end
        shape = (len(jobs), stepper.beams)
        # Shape: [sentences, beams, steps + 1]. Sentences that joined later are padded in front.
        self.history = stepper.steps.new_full((*shape, 1), start)
        self.log_probs = torch.zeros(shape, device=self.history.device)
        # All beams start alike, so only the first takes part in the first step.
        self.totals = self.log_probs.clone()
        self.totals[:, 1:] = -torch.inf
        self.live = self.totals == 0

    def __len__(self) -> int:
        return len(self.jobs)

    def tokens_so_far(self) -> List[List[List[int]]]:
        """Each beam of each sentence, without the start token."""
        return [
            [beam[len(beam) - job.steps :] for beam in beams]
            for job, beams in zip(self.jobs, self.history.tolist())
        ]

    def extend(self, offers: Offers, ran: Layout, picks: Optional[Tensor] = None) -> Tensor:
        """Take the best offers, or else `picks` among each sentence's. Return the parents."""
        width = offers.tokens.size(1)
        # A beam that has ended offers itself once, unchanged. Shapes: [sentences, beams, offers]
        tokens, gains, log_probs = (ran.pad(part) for part in offers)
        ended = ~self.live.unsqueeze(2)
        tokens, log_probs = tokens.masked_fill(ended, self.end), log_probs.masked_fill(ended, 0)
        gains = gains.masked_fill(ended, 0)
        gains[:, :, 1:].masked_fill_(ended, -torch.inf)
        totals = (gains + self.totals.unsqueeze(2)).flatten(1)
        if picks is None:
            picks = totals.topk(self.stepper.beams).indices  # Shape: [sentences, beams]
        parents = torch.div(picks, width, rounding_mode="floor")
        self.totals = totals.gather(1, picks)
        self.log_probs = (log_probs + self.log_probs.unsqueeze(2)).flatten(1).gather(1, picks)
        self.history = self.history.gather(1, parents.unsqueeze(2).expand_as(self.history))
        self._append(tokens.flatten(1).gather(1, picks))
        self.stepper.follow(parents, self.live)
        return parents

    def extend_each(self, offers: Offers) -> None:
        """`extend`, for one live beam in each sentence and one offer from each."""
        self.totals, self.log_probs = self.totals + offers.gains, self.log_probs + offers.log_probs
        self._append(offers.tokens)

    def _append(self, tokens: Tensor) -> None:
        self.history = torch.cat([self.history, tokens.unsqueeze(2)], dim=2)
        self.live = (tokens != self.end) & (self.totals > IMPOSSIBLE)
        for job in self.jobs:
            job.steps += 1

    def keep(self, staying: Sequence[bool]) -> None:
        rows = self.stepper.keep(staying)
        self.jobs = [self.jobs[row] for row in rows]
        index = self.history.new_tensor(rows)
        longest = max((job.steps for job in self.jobs), default=0)
        self.history, self.live = self.history[index, :, -longest - 1 :], self.live[index]
        self.totals, self.log_probs = self.totals[index], self.log_probs[index]

    def absorb(self, others: Sequence["Beams"]) -> None:
        """Take over the sentences of `others`, and free the memory of those that have left."""
        everyone = [self, *others]
        self.stepper.absorb([other.stepper for other in others])
        self.jobs = [job for beams in everyone for job in beams.jobs]
        width = max(beams.history.size(2) for beams in everyone)
        histories = [F.pad(beams.history, (width - beams.history.size(2), 0)) for beams in everyone]
        self.history = torch.cat(histories)
        self.totals = torch.cat([beams.totals for beams in everyone])
        self.log_probs = torch.cat([beams.log_probs for beams in everyone])
        self.live = torch.cat([beams.live for beams in everyone])
