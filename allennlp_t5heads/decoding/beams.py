"""AllenNLP's deterministic beam search, with no work on beams or sentences that have ended."""

from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

import torch
from allennlp.nn.beam_search import BeamSearch
from torch import Tensor

from allennlp_t5heads.modules.stepping import Stepper, join_at_end

# From hidden states, a count and the rows that may not end: log-probabilities and their tokens.
NextTokens = Callable[[Tensor, int, Optional[Tensor]], Tuple[Tensor, Tensor]]


class Hypothesis(NamedTuple):
    tokens: List[int]  # with the end token, unless the search was cut short
    score: float
    truncated: bool

    @classmethod
    def ending_at(cls, end: int, tokens: List[int], score: float) -> "Hypothesis":
        if end in tokens:
            return cls(tokens[: tokens.index(end) + 1], score, False)
        return cls(tokens, score, True)


class Beams:
    """Some sentences in the middle of their search. Tensors have one row for each."""

    def __init__(self, stepper: Stepper, names: List[int], start: int, search: BeamSearch) -> None:
        self.stepper, self.search = stepper, search
        device = stepper.steps.device
        self.names = torch.tensor(names, device=device)
        self.history = torch.full((len(names), search.beam_size, 1), start, device=device)
        # All beams start alike, so only the first takes part in the first step.
        self.totals = torch.full(self.history.shape[:2], -torch.inf, device=device)
        self.totals[:, 0] = 0
        self.live = self.totals == 0

    def __len__(self) -> int:
        return len(self.names)

    def advance(self, next_tokens: NextTokens) -> Dict[int, Hypothesis]:
        """Make one step. Return the sentences that it finished, which leave the batch."""
        width, end = self.search.beam_size, self.search._end_index
        too_short = None
        if self.search.min_steps:
            too_short = (self.stepper.steps < self.search.min_steps).unsqueeze(1)
            too_short = too_short.expand_as(self.live)[self.live]
        hidden = self.stepper.step(self.history[:, :, -1], self.live)
        log_probs, tokens = next_tokens(hidden, width, too_short)

        if width == 1:
            self.totals = self.totals + log_probs
        else:
            # A beam that has ended offers itself once, unchanged.
            offers = log_probs.new_full((*self.live.shape, width), -torch.inf)
            offers[:, :, 0] = 0
            offered_tokens = torch.full_like(offers, end, dtype=torch.long)
            offers[self.live], offered_tokens[self.live] = log_probs, tokens
            self.totals, choices = (offers + self.totals.unsqueeze(2)).flatten(1).topk(width)
            tokens = offered_tokens.flatten(1).gather(1, choices)
            parents = torch.div(choices, width, rounding_mode="floor")
            self.history = self.history.gather(1, parents.unsqueeze(2).expand_as(self.history))
            self.stepper.follow(parents)
        self.history = torch.cat([self.history, tokens.unsqueeze(2)], dim=2)
        self.live = tokens != end

        staying = self.live.any(1) & (self.stepper.steps < self.search.max_steps)
        if staying.all():
            return {}
        leaving = (~staying).nonzero().squeeze(1).tolist()
        finished = {int(self.names[row]): self._best(row) for row in leaving}
        rows = self.stepper.keep(staying)
        self.names, self.history = self.names[rows], self.history[rows]
        self.totals, self.live = self.totals[rows], self.live[rows]
        return finished

    def _best(self, row: int) -> Hypothesis:
        end = self.search._end_index
        tokens = self.history[row : row + 1, :, -int(self.stepper.steps[row]) :]
        scores = self.search.final_sequence_scorer.score(tokens, self.totals[row : row + 1], end)
        best = scores[0].argmax()
        return Hypothesis.ending_at(end, tokens[0, best].tolist(), float(scores[0, best]))

    def absorb(self, others: Sequence["Beams"]) -> None:
        everyone = [self, *others]
        self.stepper.absorb([other.stepper for other in others])
        self.history = join_at_end([beams.history for beams in everyone])
        self.names = torch.cat([beams.names for beams in everyone])
        self.totals = torch.cat([beams.totals for beams in everyone])
        self.live = torch.cat([beams.live for beams in everyone])
