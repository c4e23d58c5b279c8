"""Choosing among texts, and scoring given ones: a walk over the tree of their tokens.

A beginning that texts share runs once. The walk goes deep first, so the cache holds few paths.
"""

import heapq
import math
from functools import lru_cache
from typing import Dict, Generator, Iterable, List, Optional, Sequence, Tuple

import numpy
from numpy.random import Generator as Random

from allennlp_t5heads.decoding.grammar import grammar_for
from allennlp_t5heads.decoding.jobs import Hypothesis, Job, Search
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.rules import repeating
from allennlp_t5heads.decoding.sampling import draw
from allennlp_t5heads.engine.rows import Offer, Path, Row
from allennlp_t5heads.tokenization import TextTokenizer

MOST_ROWS = 64  # of one walk in one step
_FIRST_ROWS = 2  # of a walk that can rule branches out, which widens as it goes on

Found = List[Tuple[int, Hypothesis]]  # each with its number among the texts
Walk = Generator[List[Row], List[Offer], Found]


class Tree:
    """What follows some beginning."""

    __slots__ = ("branches", "number")

    def __init__(self) -> None:
        self.branches: Dict[int, Tree] = {}
        self.number: Optional[int] = None  # of the text that ends here

    @classmethod
    def of(cls, outputs: Iterable[Sequence[int]]) -> "Tree":
        root = cls()
        for number, tokens in enumerate(outputs):
            node = root
            for token in tokens:
                node = node.branches.get(token) or node.branches.setdefault(token, cls())
            node.number = number
        return root


class Choices:
    """The choices that the other options allow. No limit on steps applies to them."""

    def __init__(self, tokenizer: TextTokenizer, options: SearchOptions) -> None:
        texts = tokenizer.told_apart(options.choices or ())
        allowed = {ids: text for ids, text in texts.items() if _is_allowed(text, ids, options)}
        if options.has_grammar:
            conforms = grammar_for(tokenizer, options).matches
            allowed = {ids: text for ids, text in allowed.items() if conforms(text)}
        self.texts, self.tree = list(allowed.values()), Tree.of(allowed)
        self.longest = max(map(len, allowed), default=0)


def choices_for(tokenizer: TextTokenizer, options: SearchOptions) -> Choices:
    """Requests with the same choices share one tree."""
    deciding = SearchOptions(
        choices=tuple(options.choices or ()),
        banned=tuple(options.banned),
        target_prefixes=options.target_prefixes,
        min_steps=options.min_steps,
        no_repeat_ngram_size=options.no_repeat_ngram_size,
        json_schema=options.json_schema,
        regex=options.regex,
    )
    return _choices(tokenizer, deciding)


_choices = lru_cache(maxsize=16)(Choices)


def _is_allowed(text: str, tokens: Tuple[int, ...], options: SearchOptions) -> bool:
    size = options.no_repeat_ngram_size
    return (
        len(tokens) > options.min_steps
        and text.startswith(str(options.target_prefixes))
        and not any(phrase in text for phrase in options.banned)
        and not (size and any(t in repeating(tokens[:n], size) for n, t in enumerate(tokens)))
    )


def scoring(job: Job, target: Sequence[int]) -> Search:
    ((_, found),) = yield from _walk(job, Tree.of([target]))
    return [job.output(found, math.fsum(found.log_probs))]


def choosing(job: Job, choices: Choices, generators: Sequence[Random]) -> Search:
    """The likeliest choices by summed log-probability, or one drawn by it for each generator."""
    options = job.options
    count = len(choices.texts) if job.request.ranks_all else options.n_best
    needs_all = generators or count >= len(choices.texts)
    found = yield from _walk(job, choices.tree, None if needs_all else count)
    outputs = [
        job.output(each, math.fsum(each.log_probs), choices.texts[number])
        for number, each in sorted(found)
    ]
    if generators:
        scores = numpy.array([output.score for output in outputs], numpy.float32)
        outputs = [outputs[draw(scores, options, random)] for random in generators]
    return sorted(outputs, key=lambda output: -output.score)[:count]


def _walk(job: Job, tree: Tree, count: Optional[int] = None) -> Walk:
    """Scores every text, or leaves out each beginning that is less likely than `count` texts."""
    found: Found = []
    floor, width = -math.inf, _FIRST_ROWS if count else MOST_ROWS
    reached = {tree: Hypothesis()}  # the nodes whose parents have run
    waiting: List[Tuple[Tree, int, Path]] = [(tree, job.start, ())]  # the next to run stand last
    while waiting:
        job.columns.reserve(width, {id(past): past for _, _, past in waiting}.values())
        running: Dict[Tree, Row] = {}
        while waiting and len(running) < width:
            node, token, past = waiting.pop()
            running[node] = row = Row(token, job.columns.extend(past), given=list(node.branches))
            if not count:  # No score decides the way, so what follows can run in the same step.
                waiting += [
                    (each, t, row.path) for t, each in node.branches.items() if each.branches
                ]
        offers, begun = (yield list(running.values())), []
        for (node, row), offer in zip(running.items(), offers):
            before = reached.pop(node)
            for place, (token, branch) in enumerate(node.branches.items()):
                if before.total + offer.log_probs[place] < floor:
                    continue
                if branch.branches:
                    reached[branch] = before.then(row, offer, place)
                    begun.append((branch, token, row.path))
                if branch.number is not None:
                    found.append((branch.number, before.then(row, offer, place)))
        if count:
            waiting += sorted(begun, key=lambda entry: reached[entry[0]].total)
        if count and len(found) >= count:
            found = heapq.nlargest(count, found, key=lambda entry: (entry[1].total, -entry[0]))
            floor, width = found[-1][1].total, min(2 * width, MOST_ROWS)
            waiting = [entry for entry in waiting if reached[entry[0]].total >= floor]
    return found
