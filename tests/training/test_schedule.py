import pytest
import torch

from allennlp_t5heads.training.optimizer import LinearSchedule


def rates(steps, **keys):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    schedule = LinearSchedule(optimizer, **keys)
    seen = []
    for step in range(1, steps + 1):
        schedule.step_batch(step)
        schedule.step()
        seen.append(optimizer.param_groups[0]["lr"])
    return seen


def test_a_run_of_one_step_learns():
    assert rates(1, num_epochs=1, num_steps_per_epoch=1) == [1.0]


def test_a_short_run_warms_up_for_a_tenth_of_its_steps():
    expected = [0.5, 1.0] + [left / 19 for left in range(18, 0, -1)]
    assert rates(20, num_epochs=2, num_steps_per_epoch=10) == pytest.approx(expected)


def test_a_long_run_warms_up_for_the_given_steps():
    seen = rates(5, num_epochs=1, num_steps_per_epoch=103, warmup_steps=4)
    assert seen == pytest.approx([0.25, 0.5, 0.75, 1.0, 0.99])


def test_steps_past_the_announced_end_keep_the_last_rate():
    assert rates(6, num_epochs=1, num_steps_per_epoch=4) == [1.0, 0.75, 0.5, 0.25, 0.25, 0.25]


def test_a_run_of_unknown_length_holds_the_peak_and_says_so(caplog):
    assert rates(4, num_epochs=1, warmup_steps=2) == [0.5, 1.0, 1.0, 1.0]
    assert "batches_per_epoch" in caplog.text
