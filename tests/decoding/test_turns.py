"""Whose job runs when. Time is counted in steps."""

import pytest

from allennlp_t5heads.decoding.jobs import Request
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.sampling import Seeds
from allennlp_t5heads.decoding.scheduler import Scheduler


@pytest.fixture
def scheduler(predictor):
    scheduler = Scheduler(predictor.model.t5, predictor.model.tokenizer, slots=4)
    scheduler.step_tokens = 512
    return scheduler


def request(length, steps):
    options = SearchOptions(beam_size=2, min_steps=steps, max_steps=steps)
    return Request([5 + place % 50 for place in range(length)], options)


def enter(scheduler, client, length=8, steps=3):
    return scheduler.enter(scheduler.plan(request(length, steps), Seeds()), client)


def steps_until(scheduler, job):
    return next(step for step in range(1, 1000) if job in scheduler.step())


def test_a_short_job_waits_for_no_slot_of_another_client(scheduler):
    document = [enter(scheduler, "document", steps=20) for _ in range(30)]
    scheduler.step()
    assert scheduler.running == document[:4]
    assert steps_until(scheduler, enter(scheduler, "short")) == 3


def test_clients_share_the_slots_that_come_free(scheduler):
    for _ in range(100):
        enter(scheduler, "first")
    scheduler.step()
    second = [enter(scheduler, "second") for _ in range(6)]
    assert steps_until(scheduler, second[-1]) <= 12


def test_jobs_start_and_end_while_long_sources_are_encoded(scheduler):
    longest, long = enter(scheduler, "longest", 3000), enter(scheduler, "long", 600)
    scheduler.step()
    assert steps_until(scheduler, enter(scheduler, "short")) == 3
    assert not long.outputs
    steps_until(scheduler, long)
    assert not longest.outputs and not scheduler.running
    steps_until(scheduler, longest)
    assert [longest.outputs, long.outputs] == scheduler.run([longest.request, long.request])


def test_a_step_encodes_few_sources_and_the_short_one_first(scheduler):
    for client in range(10):
        enter(scheduler, client, 400, steps=20)
    short = enter(scheduler, "short")
    scheduler.step()
    assert len(scheduler.running) == 2 and short in scheduler.running


def test_a_stream_of_short_jobs_does_not_starve_a_longer_one(scheduler):
    longer = enter(scheduler, "longer", 400, steps=1)
    for step in range(3):
        for client in range(6):
            enter(scheduler, (step, client), 100, steps=1)
        scheduler.step()
    assert longer.outputs


def test_large_jobs_leave_room_for_small_ones(scheduler):
    scheduler.room = 350
    large = [enter(scheduler, client, steps=50) for client in range(5)]  # 108 tokens each
    scheduler.step()
    assert scheduler.running == large[:2]
    assert steps_until(scheduler, enter(scheduler, "small")) == 3
    steps_until(scheduler, large[-1])


def test_a_job_is_cancelled_wherever_it_is(scheduler):
    jobs = [enter(scheduler, "many", steps=9) for _ in range(6)] + [enter(scheduler, "long", 900)]
    scheduler.step()
    scheduler.step()
    kept = enter(scheduler, "kept")
    for job in [*jobs, enter(scheduler, "blank", 0)]:
        scheduler.cancel(job)
    assert [scheduler.step() for _ in range(3)] == [[], [], [kept]]
    assert not scheduler and not scheduler._encodings and not scheduler._due


@pytest.mark.parametrize("extreme", [{"temperature": 1e-300, "top_p": 0.5}, {"top_p": 1e-300}])
def test_sampling_ends_at_the_extremes_where_it_is_greedy(predictor, extreme):
    texts = ["The house is small."]
    assert predictor.generate(texts, max_steps=5, **extreme) == predictor.generate(texts, 1, 5)
