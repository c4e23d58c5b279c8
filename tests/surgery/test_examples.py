import json
import math

import pytest

from allennlp_t5heads import Examples, T5HeadsPredictor, read_checkpoint, resize_heads
from allennlp_t5heads.checkpoints.vocabulary import trim
from allennlp_t5heads.errors import InputError
from support.texts import PAIRS, SENTENCES

SOURCES, TARGETS = map(list, zip(*PAIRS))


@pytest.fixture(scope="module")
def flan(tiny_checkpoint):
    return read_checkpoint(tiny_checkpoint).with_prefix("The ")


def test_every_format_gives_the_same_examples(flan, pairs_file, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"en": s, "de": t}) for s, t in PAIRS))
    for suffix, texts in ("en", SOURCES), ("de", TARGETS):
        (tmp_path / f"b.{suffix}").write_text("\n".join(texts), encoding="utf-8")
    expected = zip(*map(flan.tokenizer.encode, (["The " + text for text in SOURCES], TARGETS)))
    pairs = Examples(flan, PAIRS).pairs

    assert sorted(pairs) == sorted(expected)
    for path, reader in [
        (pairs_file, None),
        (tmp_path / "a.jsonl", {"source_field": "en", "target_field": "de"}),
        (tmp_path / "b", {"source_suffix": ".en", "target_suffix": ".de"}),
    ]:
        assert Examples(flan, path, reader=reader).pairs == pairs


def test_raw_text_is_corrupted_as_in_training(flan, tmp_path):
    (tmp_path / "raw.txt").write_text("\n".join(SENTENCES), encoding="utf-8")
    reader = {"span_corruption": {"density": 0.15, "mean_length": 3}, "source_max_tokens": 32}
    examples = Examples(flan, tmp_path / "raw.txt", reader=reader)
    assert {target[0] for _, target in examples.pairs} == {flan.tokenizer.sentinels[0]}


def test_with_sources_alone_the_targets_are_the_greedy_outputs(flan, tiny_checkpoint):
    examples = Examples(flan, ["", *SOURCES[:4]])
    outputs = T5HeadsPredictor.load(tiny_checkpoint, prefix="The ").generate(SOURCES[:4], 1)
    assert examples.targets_are_outputs
    assert sorted(flan.tokenizer.decode([t for _, t in examples.pairs])) == sorted(outputs)


def test_perplexity_is_that_of_the_predictors_scores(flan, tiny_checkpoint):
    scores = T5HeadsPredictor.load(tiny_checkpoint, prefix="The ").score(SOURCES, TARGETS)
    expected = math.exp(-sum(scores) / sum(map(len, flan.tokenizer.encode(TARGETS))))
    assert Examples(flan, PAIRS, batch_size=5).perplexity(flan) == pytest.approx(expected, 1e-4)


def test_the_sample_spans_sorted_data_and_no_source_is_on_both_sides_of_the_split(flan):
    examples = Examples(flan, (pair for pair in PAIRS for _ in range(500)), max_pairs=100)
    calibration, held_out = ({tuple(s) for s, _ in part.pairs} for part in examples.split())
    assert (len(examples), len(calibration), len(held_out)) == (100, 12, 4)
    assert not calibration & held_out


def test_unusable_data_is_refused(flan):
    with pytest.raises(InputError, match=r"Too little data: the 1 pair.* need at least 32"):
        resize_heads(flan, Examples(flan, PAIRS[:1]), 4)
    with pytest.raises(InputError, match="Too little data: there is one source"):
        Examples(flan, PAIRS[:1] * 50).split()
    with pytest.raises(InputError, match="no source text"):
        Examples(flan, [" "])
    with pytest.raises(InputError, match="neither a text nor a pair"):
        Examples(flan, [("a", 1)])
    with pytest.raises(InputError, match="another tokenizer"):
        Examples(flan, PAIRS).perplexity(trim(flan, set(), all_scripts=False))


def test_a_long_pair_is_whole_and_in_a_batch_of_its_own(tiny_checkpoint):
    pairs = [("a " * 3000, "b"), *[(f"a {number}", "b") for number in range(4)]]
    batches = list(Examples(read_checkpoint(tiny_checkpoint), pairs, batch_size=4).batches())
    assert [len(batch.source.ids) for batch in batches] == [1, 4]
    assert batches[0].source.ids.size(1) > 3000
