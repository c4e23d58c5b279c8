from dataclasses import astuple

import pytest
import torch

from allennlp_t5heads.analysis import exposure
from allennlp_t5heads.analysis.exposure import exposure_bias
from allennlp_t5heads.analysis.plots import exposure_figure
from allennlp_t5heads.t5_module import TransformerModule
from support.analysed_models import attentive_reference, from_scratch, pretrained


@pytest.fixture(scope="module")
def case(tiny_checkpoint):
    return pretrained(tiny_checkpoint)


@pytest.fixture(scope="module")
def reference(tiny_checkpoint):
    return attentive_reference(tiny_checkpoint)


def log_probs(reference, source, history):
    inputs = torch.tensor([[0, *history]])
    return reference(torch.tensor([source]), decoder_input_ids=inputs).logits[0].log_softmax(-1)


def greedy(reference, source, steps):
    """Exactly `steps` tokens, going on past the end token."""
    tokens = []
    for _ in range(steps):
        tokens.append(int(log_probs(reference, source, tokens)[-1].argmax()))
    return tokens


@pytest.fixture(scope="module")
def own_outputs(case, reference):
    return [greedy(reference, source, len(target)) for source, target in zip(*case[1:])]


@pytest.mark.parametrize("batch_size", [1, 4])
def test_figures_equal_transformers_whatever_the_batch(case, reference, own_outputs, batch_size):
    module, sources, _ = case
    # Right at first and wrong later, so that the accuracies are not simply zero.
    targets = [own[:2] + [9] + own[3:] for own in own_outputs]
    rows = []  # position, then accuracy and NLL after the gold history and after its own
    for source, target, own in zip(sources, targets, own_outputs):
        forced, free = (log_probs(reference, source, history[:-1]) for history in (target, own))
        for slot, gold in enumerate(target):
            scores = [(run[slot].argmax() == gold, -run[slot, gold]) for run in (forced, free)]
            rows.append([slot, *map(float, scores[0] + scores[1])])
    table = torch.tensor(rows)

    def expected(chosen):
        _, forced, forced_nll, free, free_nll = chosen.mean(0).tolist()
        accuracy, nll = (forced, free, forced - free), (forced_nll, free_nll, free_nll - forced_nll)
        return pytest.approx((len(chosen), *accuracy, *nll), abs=1e-4)

    result = exposure_bias(module.train(), sources, targets, batch_size)
    assert astuple(result.overall) == expected(table)
    assert len(result.by_position) == max(map(len, targets))
    for slot, row in enumerate(result.by_position):
        assert astuple(row) == expected(table[table[:, 0] == slot])


def test_the_gaps_are_zero_at_slot_zero_and_not_later(case):
    first, *later = exposure_bias(*case).by_position
    assert (first.accuracy_gap, first.nll_gap) == pytest.approx((0, 0), abs=1e-6)
    assert all(abs(row.nll_gap) > 1e-4 for row in later)


def test_the_gaps_are_zero_on_the_models_own_output(case, own_outputs):
    assert any(1 in own[:-1] for own in own_outputs)  # an end token does not stop the run
    for row in exposure_bias(case[0], case[1], own_outputs).by_position:
        assert (row.free_running_accuracy, row.accuracy_gap, row.nll_gap) == (1, 0, 0)


@pytest.mark.parametrize("slot", [0, 3])
def test_both_runs_first_err_in_the_same_slot(case, own_outputs, slot):
    target = list(own_outputs[2])
    target[slot] += 1
    rows = exposure_bias(case[0], [case[1][2]], [target]).by_position
    assert [row.teacher_forced_accuracy for row in rows].index(0) == slot
    assert [row.free_running_accuracy for row in rows].index(0) == slot


def test_logits_exist_for_a_few_tokens_at_a_time(case, monkeypatch):
    whole = exposure_bias(*case)
    logits, rows = case[0].logits, []
    monkeypatch.setattr(exposure, "LOGIT_ROWS", 7)
    monkeypatch.setattr(case[0], "logits", lambda x, *a: rows.append(len(x)) or logits(x, *a))
    assert astuple(exposure_bias(*case).overall) == pytest.approx(astuple(whole.overall), abs=1e-5)
    assert max(rows) == 7


def test_a_target_as_long_as_the_position_table_is_measured():
    module = from_scratch(TransformerModule, decoder_attention="rposnet", max_positions=4)
    result = exposure_bias(module, [[5, 1], [6, 7, 1]], [[4, 5, 6, 1], [1]])
    assert [row.tokens for row in result.by_position] == [2, 1, 1, 1]


def test_the_plot_leaves_out_positions_that_few_targets_reach():
    result = exposure_bias(from_scratch(), [[5, 1]] * 21, [[4, 1]] * 20 + [[4, 5, 6, 1]])
    forced, free = exposure_figure(result).axes[1].lines
    assert list(forced.get_ydata()) == [row.teacher_forced_nll for row in result.by_position[:2]]
    assert list(free.get_ydata()) == [row.free_running_nll for row in result.by_position[:2]]
