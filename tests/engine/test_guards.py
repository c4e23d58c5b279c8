"""Nothing that Python passes can crash the engine, and it shares a process politely."""

import os
import signal
import tracemalloc

import numpy
import pytest
import torch
from allennlp.nn.checkpoint import CheckpointWrapper

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.engine.rows import Row
from allennlp_t5heads.layers.linear import Linear
from support.texts import SENTENCES


@pytest.fixture
def predictor(tiny_checkpoint):
    threads = torch.get_num_threads()
    yield T5HeadsPredictor.load(tiny_checkpoint)
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (Row(10**6, (0,)), IndexError),
        (Row(-1, (0,)), IndexError),
        (Row(0, ()), ValueError),
        (Row(0, (-1, 0)), OverflowError),
        (Row(0, (0,), given=[10**6]), IndexError),
        (Row(0, (0,), given=[-1]), IndexError),
        (Row(0, (0,), 1, numpy.zeros(2, "u1")), ValueError),
    ],
)
def test_a_bad_row_is_refused(predictor, row, error):
    runner = predictor.model.scheduler(1).runner
    (caches,) = runner.encode([[5, 1]])
    with pytest.raises(error):
        runner.step(caches, [[row]])
    (offer,) = runner.step(caches, [[Row(0, (0,), best=10**9)]])
    assert sorted(offer.tokens) == list(range(len(predictor.model.tokenizer)))


@pytest.mark.parametrize("source", [[], [10**6], [-1]])
def test_a_bad_source_is_refused(predictor, source):
    with pytest.raises((IndexError, ValueError)):
        list(predictor.model.scheduler(1).runner.encode([source]))


def test_a_misshapen_weight_never_reaches_the_engine(predictor):
    for name, weight in predictor.model.t5.named_parameters():
        whole = weight.data
        weight.data = whole[..., :-1]
        assert predictor.kernels == "torch", name
        weight.data = whole
    assert predictor.kernels != "torch"


@pytest.mark.parametrize(
    "method",
    ["encode", "logits", "encoder.blocks.1.forward", "decoder.blocks.0.layer.1.leave"],
)
def test_a_replaced_method_is_called(predictor, method):
    path, _, name = method.rpartition(".")
    part, calls = predictor.model.t5.get_submodule(path), []
    own = getattr(part, name)
    setattr(part, name, lambda *arguments: calls.append(name) or own(*arguments))
    predictor.generate(SENTENCES[:1], max_steps=2)
    assert calls


@pytest.mark.parametrize("wrapper", ["torch", "fairscale"])
def test_gradient_checkpointing_keeps_the_engine(predictor, wrapper):
    predictor.model.t5.wrap_blocks(CheckpointWrapper.by_name(wrapper)())
    assert predictor.kernels != "torch"


def test_a_float_layer_among_integer_ones_changes_no_score(tiny_checkpoint):
    predictor = T5HeadsPredictor.load(tiny_checkpoint, precision="int8")
    before = predictor.score(SENTENCES[:2], SENTENCES[:2])
    predictor.model.precision = "float32"
    attention = predictor.model.t5.decoder.blocks[0].self_attention
    weight, attention.key = attention.key.restored(), Linear(*attention.key.shape[::-1], bias=False)
    attention.key.weight.data = weight
    assert predictor.score(SENTENCES[:2], SENTENCES[:2]) == pytest.approx(before, rel=0.02)


def test_running_out_of_memory_is_a_memory_error(predictor):
    runner = predictor.model.scheduler(1).runner
    runner._weights.entries["cross"] = 1 << 50
    with pytest.raises(MemoryError):
        list(runner.encode([[5, 1]]))


def test_memory_is_linear_in_the_source(predictor):
    def peak(length):
        runner = predictor.model.scheduler(1).runner
        tracemalloc.start()
        list(runner.encode([[5] * length]))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert 3 < peak(4000) / peak(1000) < 4.1


def test_a_signal_interrupts_a_long_source_and_the_next_search_works(predictor):
    expected = predictor.generate(SENTENCES[:2], max_steps=5)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    runner, stretches = predictor.model.scheduler(1).runner, []
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        stretches.extend(runner.encode([[5] * 100_000]))
    signal.signal(signal.SIGVTALRM, previous)
    assert not any(stretches) and predictor.generate(SENTENCES[:2], max_steps=5) == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_starts_threads_of_its_own(predictor):
    torch.set_num_threads(3)
    runner = predictor.model.scheduler(1).runner

    def offers():
        return runner.step(next(runner.encode([[5] * 50])), [[Row(0, (0,), 3)]])

    expected, child = offers(), os.fork()
    if not child:
        signal.alarm(20)
        is_same = offers() == expected
        torch.set_num_threads(2)  # which has to stop the threads that it had
        os._exit(0 if is_same and offers() == expected else 1)
    assert os.waitpid(child, 0)[1] == 0
