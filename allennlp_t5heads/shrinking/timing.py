"""How fast a model answers, and the gentlest sizes that make it a given number of times faster."""

import gc
import logging
from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import Callable, Dict, List, Sequence

from allennlp_t5heads.answers import answers
from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.data.lessons import Lesson
from allennlp_t5heads.data.reader import Input
from allennlp_t5heads.decoding.jobs import Request
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.scheduler import Scheduler
from allennlp_t5heads.model import T5HeadsModel
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.predictor import T5HeadsPredictor
from allennlp_t5heads.shrinking.teaching import renumbered
from allennlp_t5heads.surgery.thinning import Sizes, cut_to

logger = logging.getLogger(__name__)


def least_seconds(jobs: Sequence[Callable[[], object]], repeats: int = 2) -> List[float]:
    """Each job's best time. They take turns, so that a busy moment does not fall on one alone."""
    rounds = [[timeit(job, setup=gc.enable, number=1) for job in jobs] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds)]


def texts_a_second(
    predictors: Sequence[T5HeadsPredictor],
    texts: Sequence[Input],
    singles: int,
    repeats: int = 2,
) -> Dict[str, List[float]]:
    """Each predictor's speed on all `texts` together, and on the first few one at a time."""

    def job(predictor: T5HeadsPredictor, calls: List[Sequence[Input]]) -> Callable[[], object]:
        """What `generate` does, but for its notices, which every repeat would give again."""
        model, options = predictor.model, predictor.model.search_options()
        return lambda: [answers(predictor.questions(c, options), model.search) for c in calls]

    speeds = {}
    alone: List[Sequence[Input]] = [[text] for text in texts[:singles]]
    for name, calls in {"batch": [texts], "one": alone}.items():
        times = least_seconds([job(predictor, calls) for predictor in predictors], repeats)
        speeds[name] = [sum(map(len, calls)) / seconds for seconds in times]
    return speeds


class SizeTimer:
    """Times sizes before they are trained, by giving each output the length of the original's."""

    def __init__(
        self, start: Checkpoint, model: T5HeadsModel, lessons: List[Lesson], original: Checkpoint
    ) -> None:
        """`model` and `lessons` are the `original`'s. `start` is that, with fewer tokens or all."""
        self._start, self._model = start, model
        self.steps = ladder(Sizes.of(start.geometry), has_labels(start))
        options = SearchOptions(beam_size=1 if has_labels(start) else model.options.beam_size)
        self._requests = [
            [
                Request(source, replace(options, max_steps=len(target)), stops_at_end=False)
                for source, target, *_ in own
            ]
            for own in (lessons, renumbered(lessons, original, start))
        ]

    def speedup(self, sizes: Sizes) -> float:
        model = self._model
        smaller: EncoderDecoder = cut_to(self._start, sizes).build()
        smaller.eval().to(model.t5.device)
        jobs = [
            partial(Scheduler(own, precision=model.precision).run, requests)
            for own, requests in zip((model.t5, smaller), self._requests)
        ]
        old, new = least_seconds(jobs)
        logger.info("%s: %.2f times as fast.", sizes, old / new)
        return old / new

    def sizes_for(self, wanted: float) -> Sizes:
        """The smallest sizes, if no others are fast enough."""
        low, high = -1, len(self.steps) - 1  # too slow, and fast enough
        while high - low > 1:
            middle = (low + high) // 2
            is_fast = self.speedup(self.steps[middle]) >= wanted
            low, high = (low, middle) if is_fast else (middle, high)
        return self.steps[high]


def has_labels(checkpoint: Checkpoint) -> bool:
    task = checkpoint.task
    return all(task.part(name).target_labels for name in task.parts or [None])


def ladder(sizes: Sizes, for_labels: bool) -> List[Sizes]:
    """From `sizes` down, a little at each step, and first what is missed least."""
    encoder, decoder, width = sizes
    floors = [
        ("feedforward_size", width // 2),
        ("decoder_layers", 1 if for_labels else max(decoder // 3, 2)),
        ("encoder_layers", encoder // 2 if for_labels else encoder),
        ("feedforward_size", width // 4),
        ("encoder_layers", encoder // 2),
        ("decoder_layers", 1),
        ("encoder_layers", 1),
    ]
    steps = [sizes]
    for name, floor in floors:
        stride = max(width // 8, 1) if name == "feedforward_size" else 1
        while getattr(steps[-1], name) - stride >= max(floor, 1):
            steps.append(steps[-1]._replace(**{name: getattr(steps[-1], name) - stride}))
    return steps
