"""One step of the search: from the decoder's states to each beam's next token."""

from functools import partial
from typing import List, Optional, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.decoding import allennlp_parts
from allennlp_t5heads.decoding.beams import Beams, Offers
from allennlp_t5heads.decoding.decoder import PreparedDecoder
from allennlp_t5heads.decoding.jobs import Job
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.rules import bans_for, repeating
from allennlp_t5heads.decoding.sampling import sample
from allennlp_t5heads.decoding.top_tokens import top
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.tokenization import TextTokenizer

Entries = Tuple[List[int], List[int]]  # rows, and a token for each


class Chooser:
    """Unless `scored`, greedy search skips the log-probabilities, which cost it a fifth."""

    def __init__(
        self,
        decoder: PreparedDecoder,
        options: SearchOptions,
        tokenizer: Optional[TextTokenizer],
        scored: bool,
    ) -> None:
        self.output, self.geometry, self.options = decoder.output, decoder.geometry, options
        self.vocabulary = self.geometry.vocab_size if tokenizer is None else len(tokenizer)
        self.bans = None
        if options.banned and tokenizer is not None:
            self.bans = bans_for(tokenizer, tuple(options.banned))
            self._always_banned = torch.tensor(self.bans.always, device=decoder.device).long()
        self._has_own_parts = bool(options.constraints) or options.sampler is not None
        is_greedy = options.beam_size == 1 and not (options.samples or self._has_own_parts)
        self.needs_scores = scored or not is_greedy or options.repetition_penalty != 1
        # A CPU skips the beams that have ended. Another device would have to stop to count them.
        self.follows_each_step = decoder.device.type == "cpu"

    def advance(self, beams: Beams) -> None:
        options = self.options
        is_single = options.beam_size == 1 and self.follows_each_step and not self._has_own_parts
        if self.follows_each_step and not self._has_own_parts:
            ran = Layout(beams.live, is_full=is_single)
        else:
            ran = Layout(torch.ones_like(beams.live), is_full=True)
        hidden = beams.stepper.step(beams.history[:, :, -1], ran)  # Shape: [rows that ran, D]
        picks = None
        if not self.needs_scores:
            gains, tokens = self.output.best(hidden, partial(self._forbid, beams, ran))
            offers = Offers(tokens, gains, gains)
        else:
            log_probs, scores = self._scores(beams, ran, self.output.logits(hidden))
            if options.sampler is not None:
                gains, tokens, picks = allennlp_parts.sample(options, beams, scores)
            elif options.samples:
                tokens = sample(scores, options, [job.random for job in beams.jobs if job.random])
                gains = scores.gather(1, tokens)
            else:
                # Fewer offers than beams could not fill them at the first step.
                gains, tokens = top(scores, options.beam_size)
                if options.per_node_beam_size is not None and beams.jobs[0].steps:
                    gains[:, options.per_node_beam_size :] = -torch.inf
            offers = Offers(tokens, gains, log_probs.gather(1, tokens))
        if is_single:
            beams.extend_each(offers)
        else:
            parents = beams.extend(offers, ran, picks)
            allennlp_parts.update_constraints(options, beams, parents)

    def _scores(self, beams: Beams, ran: Layout, logits: Tensor) -> Tuple[Tensor, Tensor]:
        """The model's log-probabilities [rows, vocabulary], and the scores to choose by."""
        options = self.options
        if options.repetition_penalty == 1:
            log_probs = scores = torch.log_softmax(logits, 1, out=logits)
        else:
            # As in transformers, a beam's log-probabilities are penalised, and otherwise logits.
            log_probs = logits.log_softmax(1)
            scores = self._penalised(beams, ran, logits if beams.stepper.beams == 1 else log_probs)
        if options.constraints:
            scores = allennlp_parts.constrained(options, beams, scores)
        return log_probs, self._forbid(beams, ran, scores)

    def _penalised(self, beams: Beams, ran: Layout, scores: Tensor) -> Tensor:
        history, penalty = ran.pack(beams.history), self.options.repetition_penalty
        # The padding before a history stands for its start token, which counts as used.
        ages = torch.arange(history.size(1) - 1, -1, -1, device=history.device)
        is_padding = ages > beams.stepper.steps[ran.places[0]].unsqueeze(1) - 1
        history = history.masked_fill(is_padding, self.geometry.decoder_start_token_id)
        used = scores.gather(1, history)
        scores = scores.scatter(1, history, torch.where(used < 0, used * penalty, used / penalty))
        return scores.log_softmax(1) if beams.stepper.beams == 1 else scores

    def _forbid(self, beams: Beams, ran: Layout, scores: Tensor) -> Tensor:
        """Set to −∞, in place, the scores [rows, vocabulary] of tokens that may not come next."""
        restricted, allowed, forbidden = self._ask_rules(beams, ran)
        kept = scores[allowed] if restricted else None
        scores[:, self.vocabulary :] = -torch.inf  # These ids have no text.
        if self.options.min_steps:
            is_short = beams.stepper.steps[ran.places[0]] <= self.options.min_steps
            scores[:, self.geometry.eos_token_id].masked_fill_(is_short, -torch.inf)
        if self.bans is not None:
            scores.index_fill_(1, self._always_banned, -torch.inf)
        if forbidden[0]:
            scores[forbidden] = -torch.inf
        if kept is not None:
            scores[restricted] = -torch.inf
            scores[allowed] = kept
        return scores

    def _ask_rules(self, beams: Beams, ran: Layout) -> Tuple[List[int], Entries, Entries]:
        """The rows that are held to a path, their allowed entries, and other forbidden entries."""
        restricted: List[int] = []
        allowed: Entries = ([], [])
        forbidden: Entries = ([], [])
        size = self.options.no_repeat_ngram_size
        if size or self.bans is not None or any(job.path for job in beams.jobs):
            so_far = beams.tokens_so_far()
            for row, (sentence, beam) in enumerate(zip(*(part.tolist() for part in ran.places))):
                only, never = self._rules_for(beams.jobs[sentence], so_far[sentence][beam])
                restricted += [row] * bool(only)
                for entries, tokens in ((allowed, only), (forbidden, never)):
                    entries[0].extend([row] * len(tokens))
                    entries[1].extend(tokens)
        return restricted, allowed, forbidden

    def _rules_for(self, job: Job, tokens: List[int]) -> Tuple[List[int], List[int]]:
        """After `tokens`: the only tokens allowed, if they are few, and else those forbidden."""
        never: List[int] = []
        if job.path is not None:
            if tuple(tokens) in job.path.allowed:
                return job.path.allowed[tuple(tokens)], never
            never += job.path.forbidden.get(tuple(tokens), ())
        if self.options.no_repeat_ngram_size:
            start = self.geometry.decoder_start_token_id
            never += repeating([start, *tokens], self.options.no_repeat_ngram_size)
        if self.bans is not None:
            never += self.bans.after(tokens)
        return [], never
