import json
import random
from collections import Counter
from statistics import fmean

import pytest

from allennlp_t5heads.data.corruption import SpanCorruption
from allennlp_t5heads.tokenization import TextTokenizer
from support.readers import make_loader
from support.runs import assert_same_weights
from support.texts import PAIRS
from support.tokenizer_files import sentencepiece_model

LINES = [text for pair in PAIRS for text in pair]


def hidden_spans(source, target, sentinels):
    """The original tokens, and the spans that were hidden, without the end tokens."""
    spans = {}
    for token in target[:-1]:
        if token in sentinels:
            span = spans[token] = []
        else:
            span.append(token)
    assert list(spans) == [t for t in source if t in sentinels] == list(sentinels[: len(spans)])
    return [t for token in source[:-1] for t in spans.get(token, [token])], list(spans.values())


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """T5's kind, with all 100 sentinels."""
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "spiece.model").write_bytes(sentencepiece_model("t5"))
    return TextTokenizer.load(folder)


@pytest.mark.parametrize("density, mean_length", [(0.15, 3), (0.5, 8), (0.9, 1)])
def test_the_share_the_lengths_and_the_order(tokenizer, density, mean_length):
    keys = {"density": density, "mean_length": mean_length}
    corruption = SpanCorruption(keys, tokenizer, "", 512, 512)
    lengths = Counter()
    for seed, size in enumerate([*range(2, 40), *[corruption.window] * 50]):
        tokens = random.Random(seed).choices(range(3, 100), k=size)
        source, target = corruption.corrupt(tokens, seed)
        restored, spans = hidden_spans(source, target, tokenizer.sentinels)
        assert restored == tokens and all(spans) and source[0] == tokens[0]
        assert source[-1] == target[-1] == tokenizer.eos_id
        assert (len(source), len(target)) == corruption.lengths(size) <= (512, 512)
        assert abs(sum(map(len, spans)) - density * size) <= 1
        lengths.update(map(len, spans) if size == corruption.window else ())
    if density < 0.9:  # beyond that, too few tokens are left to keep such short spans apart
        assert fmean(lengths.elements()) == pytest.approx(mean_length, rel=0.03)
        # Lengths are close to geometric, so one span in `mean_length` is a single token.
        assert lengths[1] / sum(lengths.values()) == pytest.approx(1 / mean_length, abs=0.04)


def test_the_default_window_is_t5s(tokenizer):
    corruption = SpanCorruption({}, tokenizer, "", 512, 512)
    assert (corruption.window, corruption.lengths(568)) == (568, (512, 114))


def test_byt5_is_masked_as_in_its_pretraining(make_checkpoint):
    corruption = SpanCorruption({}, TextTokenizer.load(make_checkpoint("byt5")), "", 1024, 512)
    for side in corruption.corrupt([100] * corruption.window, seed=0):
        assert [token for token in side if token != 100] == [*range(258, 249, -1), 1]
    assert corruption.lengths(corruption.window) == (1024, 189)  # the ByT5 paper's


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_no_text_is_lost_between_windows(make_reader, make_checkpoint, write, name):
    keys = {"span_corruption": {}, "source_max_tokens": 60, "source_field": "text"}
    reader, lines = make_reader(make_checkpoint("byt5"), **keys), ["a\tb", *LINES]
    rows = lines if name == "a.txt" else [json.dumps({"text": line}) for line in lines]
    tokens = []
    for instance in reader.read(write("\n".join(rows), name)):
        sides = (list(instance[key].token_ids) for key in ("source_tokens", "target_tokens"))
        tokens += hidden_spans(*sides, reader.tokenizer.sentinels)[0]
    assert reader.tokenizer.decode([tokens]) == ["\n".join(lines)]


@pytest.mark.parametrize("loading", [{}, {"max_instances_in_memory": 99, "num_workers": 1}])
def test_spans_are_new_in_each_epoch_of_training_and_fixed_for_scoring(make_reader, write, loading):
    reader = make_reader(span_corruption={}, source_max_tokens=60)
    path = write("\n".join(LINES), "a.txt")

    def two_epochs(reader):
        loader = make_loader(reader, path, batch_size=99, **loading)
        return [[b["target_tokens"]["tokens"]["token_ids"].tolist() for b in loader] for _ in "12"]

    first, second = two_epochs(reader)
    assert first != second
    first, second = two_epochs(reader.for_evaluation())
    assert first == second


def test_a_recovered_run_draws_the_same_spans(tiny_config, run_allennlp, write, tmp_path):
    path, run = write("\n".join(LINES), "a.txt"), tmp_path / "run"
    overrides = {
        "dataset_reader.span_corruption": {},
        "dataset_reader.source_max_tokens": 40,
        "train_data_path": path,
        "validation_data_path": path,
        "trainer.num_epochs": 2,
        "trainer.run_confidence_checks": False,  # Their hooks change a first step's rounding.
        "trainer.checkpointer": {"type": "t5heads"},
    }
    command = ["train", tiny_config(tmp_path, metrics=[]), "-s", run, "-o", json.dumps(overrides)]
    assert run_allennlp(*command).returncode == 0
    (run / "model_state_e2_b0.th").rename(tmp_path / "unbroken.th")
    (run / "model.tar.gz").unlink()
    assert run_allennlp(*command, "--recover").returncode == 0
    assert_same_weights(run / "model_state_e2_b0.th", tmp_path / "unbroken.th")
