"""Requests with options of their own share steps, and none is changed by its neighbours."""

import random

import pytest
from allennlp.nn.beam_search import FinalSequenceScorer

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.decoding.jobs import Request
from allennlp_t5heads.decoding.options import SearchOptions
from support.texts import SENTENCES

KINDS = [
    {"beam_size": 1},
    {"beam_size": 1, "banned": ["e"], "min_steps": 3},
    {"beam_size": 3, "n_best": 2},
    {"beam_size": 2, "repetition_penalty": 2.0, "target_prefixes": "Das "},
    {"top_p": 0.9, "seed": 1, "n_best": 2},
    {"top_k": 4, "seed": 2},
    {"choices": ["Das Haus", "Das Haus ist klein.", "Ein Hund"], "n_best": 2},
]


def request(predictor, text, **options):
    (source,) = predictor.model.tokenizer.encode([text])
    return Request(source, SearchOptions(max_steps=20).updated(**options))


def finish(scheduler):
    finished = []
    while scheduler:
        finished += scheduler.step()
    return finished


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_an_answer_is_the_same_to_the_bit_whatever_comes_and_goes(tiny_checkpoint, precision):
    predictor, rng = T5HeadsPredictor.load(tiny_checkpoint, precision), random.Random(0)
    scheduler, jobs, finished, cancelled = predictor.model.scheduler(5), [], [], []
    for text in SENTENCES:
        jobs.append(scheduler.add(request(predictor, text, **rng.choice(KINDS))))
        for _ in range(rng.randrange(4)):
            finished += scheduler.step()
        victim = rng.choice(jobs[-6:])
        if rng.random() < 0.3 and victim not in finished + cancelled:
            scheduler.cancel(victim)
            cancelled.append(victim)
    finished += finish(scheduler)
    assert cancelled and sorted(map(id, finished + cancelled)) == sorted(map(id, jobs))
    for job in finished:
        assert [job.outputs] == predictor.model.search([job.request])


def test_a_free_slot_is_filled_at_the_next_step(predictor, steps):
    lengths = [9, 2, 3, 4]
    asked = [request(predictor, "a", top_k=1, min_steps=n, max_steps=n) for n in lengths]
    predictor.model.scheduler(2).run(asked)
    assert list(map(len, steps)) == [2] * 9


def test_a_long_source_stalls_no_running_job(predictor):
    scheduler = predictor.model.scheduler(2)
    short = scheduler.add(request(predictor, "a", top_k=1, min_steps=5, max_steps=5))
    scheduler.step()
    long = scheduler.add(request(predictor, " ".join(SENTENCES * 3), beam_size=1, max_steps=1))
    assert finish(scheduler) == [short, long]


def test_one_jobs_error_touches_no_other(predictor):
    class Broken(FinalSequenceScorer):
        def score(self, *arguments):
            raise ZeroDivisionError

    scheduler, good = predictor.model.scheduler(2), request(predictor, "a")
    jobs = (
        scheduler.add(good._replace(options=SearchOptions(max_steps=2, scorer=Broken()))),
        scheduler.add(good),
    )
    finish(scheduler)
    assert isinstance(jobs[0].error, ZeroDivisionError)
    assert [jobs[1].outputs] == predictor.model.search([good])


def test_guessed_tokens_save_steps_and_change_nothing(predictor, steps):
    asked = [
        request(predictor, text, beam_size=1, min_steps=60, max_steps=60) for text in SENTENCES[:8]
    ]
    together = predictor.model.search(asked)
    assert together == predictor.model.search(
        [each._replace(options=each.options.updated(top_k=1)) for each in asked]
    )
    steps.clear()
    assert [predictor.model.search([each])[0] for each in asked] == together
    assert len(steps) < 0.9 * 8 * 60


def test_beams_give_back_the_columns_of_those_that_they_drop(predictor, steps):
    predictor.model.search([request(predictor, "a", beam_size=4, min_steps=100, max_steps=100)])
    assert 100 < max(max(row.path) for step in steps for row in step) < 200
