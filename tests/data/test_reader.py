import gc
import json
import logging
import pickle
import shlex
import tracemalloc
from collections import deque

import pytest
import torch
from allennlp.common.checks import ConfigurationError
from allennlp.data import Batch
from allennlp.data.dataset_readers.dataset_reader import DistributedInfo, WorkerInfo
from allennlp.models.archival import load_archive

from allennlp_t5heads.data.encoding import TOKEN_LIMIT
from allennlp_t5heads.errors import InputError
from support.readers import make_loader

SUMMARY_LOGGER = "allennlp_t5heads.data.summary"


@pytest.fixture
def summaries(tmp_path, caplog):
    """A function that gives the summaries so far, those of forked workers included."""
    caplog.set_level(logging.INFO, SUMMARY_LOGGER)
    handler = logging.FileHandler(tmp_path / "log", encoding="utf-8")
    handler.setFormatter(logging.Formatter("@@%(levelname)s %(message)s"))
    logging.getLogger(SUMMARY_LOGGER).addHandler(handler)
    yield lambda: (tmp_path / "log").read_text(encoding="utf-8").split("@@")[1:]
    logging.getLogger(SUMMARY_LOGGER).removeHandler(handler)
    handler.close()


def numbered(count):
    return "".join(f"a {number}\tb {number}\n" for number in range(count))


@pytest.mark.parametrize("family", ["t5_v1_1", "madlad", "byt5"])
def test_a_batch_is_padded_ids_and_masks(make_reader, make_checkpoint, write, family):
    reader = make_reader(make_checkpoint(family), source_prefix="say: ")
    path = write(
        '{"source": "a", "target": ["b c", "d"]}\n{"source": "e f", "target": "g"}', "a.json"
    )
    batch = Batch(reader.read(path)).as_tensor_dict()
    for key, texts in [("source_tokens", ["say: a", "say: e f"]), ("target_tokens", ["b c", "g"])]:
        rows = reader.tokenizer.encode(texts)
        width = max(map(len, rows))
        tokens = batch[key]["tokens"]
        assert (tokens["token_ids"].dtype, tokens["mask"].dtype) == (torch.long, torch.bool)
        padding = [reader.tokenizer.pad_id] * width
        assert tokens["token_ids"].tolist() == [(row + padding)[:width] for row in rows]
        assert tokens["mask"].tolist() == [[i < len(row) for i in range(width)] for row in rows]
    about = batch["metadata"][0]
    assert (about["source"], about["references"]) == ("a", ["b c", "d"])
    assert about["longest"] == [len(ids) for ids in reader.tokenizer.encode(["say: e f", "b c"])]


def test_truncation_keeps_the_end_token_and_the_whole_reference(
    make_reader, make_checkpoint, write
):
    reader = make_reader(make_checkpoint("byt5"), source_max_tokens=3, target_max_tokens=4)
    (instance,) = reader.read(write("abc\tabcdef\n"))
    a, b, c, end = 100, 101, 102, 1  # ByT5's ids are bytes plus 3
    assert list(instance["source_tokens"].token_ids) == [a, b, end]
    assert list(instance["target_tokens"].token_ids) == [a, b, c, end]
    assert instance["metadata"]["references"] == ["abcdef"]
    assert instance["metadata"]["source_truncated"]


def test_without_a_limit_a_text_is_whole_or_refused(make_reader, make_checkpoint, write):
    reader, text = make_reader(make_checkpoint("byt5")), "a" * (TOKEN_LIMIT - 1)
    (instance,) = reader.read(write(f"{text}\t{text}\n"))
    assert len(instance["source_tokens"]) == len(instance["target_tokens"]) == TOKEN_LIMIT > 7000
    for side, row in [("source", f"{text}a\tb"), ("target", f"b\t{text}a")]:
        with pytest.raises(InputError, match=f"line 2: The {side} .*8,192 tokens.*`{side}_max_t"):
            next(reader.read(write(f"a\tb\n{row}\n", f"{side}.tsv")))
    higher = reader.updated(source_max_tokens=9000)
    assert len(higher.encode_sources([text + "a"])[0]) == TOKEN_LIMIT + 1


def test_the_summary_comes_before_the_first_instance(make_reader, write, summaries):
    path = write(numbered(2000) + "no target\t\n" + "word " * 40 + "\tb\n" + "a\t你好\n")
    next(make_reader(source_max_tokens=20).read(path))
    (summary,) = summaries()
    assert summary.startswith(f"WARNING {path}: 2,002 pairs read, 1 skipped, 1 texts truncated")
    assert "Skipped 1 with an empty target: line 2001." in summary
    assert "truncated to 20 tokens, end token kept: line 2002. Raise `source_max_tokens`" in summary
    assert "1 target(s) that the tokenizer changes" in summary and "line 2003." in summary
    assert " extended --tokens '你' '好'`" in summary


@pytest.mark.parametrize("family, lost", [("t5_v1_1", True), ("byt5", False)])
def test_the_summary_counts_dropped_newlines_and_tabs(
    make_reader, make_checkpoint, write, family, lost
):
    rows = [{"source": f"a\n{n}", "target": t} for n, t in enumerate(["b\nc", "b c\n", "b\tc"])]
    (summary,) = make_reader(make_checkpoint(family)).summarize(write(json.dumps(rows), "a.json"))
    assert ("2 target(s) that the tokenizer" in str(summary)) == bool(summary.problems) == lost


@pytest.mark.parametrize(
    "targets", [["a，b", {"c": "d"}], ["a，b", "".join(map(chr, range(19968, 20000)))]]
)
def test_the_printed_command_cures_the_targets_that_change(
    make_reader, run_allennlp, write, tmp_path, monkeypatch, targets
):
    rows = [{"source": "a", "wanted": target} for target in ["the house", *targets]]
    path = write(json.dumps(rows), "a.json")
    (summary,) = make_reader(target_field="wanted").summarize(path)
    assert "2 target(s) that the tokenizer changes" in str(summary)
    monkeypatch.chdir(tmp_path)
    command = shlex.split(str(summary).split("`")[1])
    assert run_allennlp(*command[1:]).returncode == 0
    (summary,) = make_reader(tmp_path / "extended", target_field="wanted").summarize(path)
    assert not summary.problems


def test_only_the_start_of_a_huge_text_is_tokenized(make_reader, monkeypatch):
    reader, text = make_reader(source_max_tokens=16), " " * 3000 + "the red house " * 70_000
    encode, sizes = type(reader.tokenizer).encode, []
    expected = reader.tokenizer.encode([text[:4000]])[0][:15] + [reader.tokenizer.eos_id]

    def watched(tokenizer, texts):
        sizes.extend(map(len, texts))
        return encode(tokenizer, texts)

    monkeypatch.setattr(type(reader.tokenizer), "encode", watched)
    assert reader.encode_sources([text]) == [expected] and max(sizes) < 10_000


def test_an_error_late_in_the_file_comes_before_the_first_instance(make_reader, write):
    with pytest.raises(InputError, match="line 2001"):
        next(make_reader().read(write(numbered(2000) + "a\tb\tc\n")))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_lazy_loader_gives_each_pair_each_epoch_and_one_summary(
    make_reader, write, summaries, workers
):
    keys = {"batch_size": 4, "max_instances_in_memory": 8, "num_workers": workers}
    reader, path = make_reader(), write("a\tb\n" * 21)
    reader.summarize(path)  # as `allennlp train` does, before there are workers
    loader = make_loader(reader, path, **keys)
    for _ in range(2):
        assert sum(len(batch["metadata"]) for batch in loader) == 21
    assert [summary.split()[0] for summary in summaries()] == ["INFO"]


@pytest.mark.parametrize("count, limit", [(1, None), (12, None), (13, None), (20, 7)])
def test_shards_cover_the_file_and_are_even_across_ranks(make_reader, write, count, limit):
    reader, path = make_reader(max_instances=limit), write(numbered(count))
    real = []
    for worker in range(2):
        sizes = set()
        for rank in range(3):
            reader._set_distributed_info(DistributedInfo(3, rank))
            reader._set_worker_info(WorkerInfo(2, worker))
            shard = list(reader.read(path))
            sizes.add(len(shard))
            real += [instance.source for instance in shard if not instance["metadata"]["filler"]]
        assert len(sizes) == 1
    assert sorted(real) == sorted(f"a {number}" for number in range(limit or count))


@pytest.mark.parametrize(
    "sampler",
    [{"type": "bucket", "batch_size": 2}, {"type": "max_tokens_sampler", "max_tokens": 6}],
)
def test_samplers_sort_by_tokens_even_when_texts_are_tiny(
    make_reader, make_checkpoint, write, sampler
):
    reader, path = make_reader(make_checkpoint("byt5")), write("a\tb\ncc\td\n" * 2)
    loader = make_loader(reader, path, batch_sampler={**sampler, "padding_noise": 0})
    shapes = [tuple(batch["source_tokens"]["tokens"]["mask"].shape) for batch in loader]
    assert sorted(shapes) == [(2, 2), (2, 3)]


def test_memory_does_not_grow_with_the_file(make_reader, write):
    def peak(count):
        instances = make_reader().read(write(numbered(count), f"{count}.tsv"))
        gc.collect()  # It empties Python's lists of free objects, whose reuse is not traced.
        tracemalloc.start()
        deque(instances, maxlen=0)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(2100) * 1.2 > peak(6300)


def test_prediction_keeps_every_row_and_leaves_the_training_reader_alone(make_reader, write):
    reader, path = make_reader(max_instances=2), write("a\tb\n\nc\t\n")
    instances = list(pickle.loads(pickle.dumps(reader.for_prediction())).read(path))
    assert [str(instance) for instance in instances] == ["'a'", "''", "'c'"]
    batch = Batch(instances).as_tensor_dict()
    assert [row["blank"] for row in batch["metadata"]] == [False, True, False]
    assert "target_tokens" not in batch
    assert len(list(reader.read(path))) == 1


def test_an_encoding_of_null_is_the_default(make_reader, write):
    (pair,) = make_reader(encoding=None).pairs(write("grün\tb\n"))
    assert pair.source == "grün"


def test_json_lines_for_prediction(make_reader):
    reader = make_reader(source_field="t.en", source_prefix="say: ")
    expected = reader.tokenizer.encode(["say: a 7"])[0]
    for record in ({"t": {"en": "a 7"}}, {"source": ["a", 7]}):
        assert list(reader.text_to_instance(record)["source_tokens"].token_ids) == expected
    with pytest.raises(InputError, match="Its fields are: text"):
        reader.text_to_instance({"text": "a"})


def test_texts_from_no_file_warn_of_losses(make_reader, caplog):
    reader = make_reader(source_max_tokens=8)
    reader.encode_sources(["a"])
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    reader.encode_sources(["word " * 20, "你"])
    assert "1 source(s) truncated to 8 tokens" in caplog.text
    assert "cannot represent, such as '你'" in caplog.text
    with pytest.raises(InputError, match="limit of 1,000,000"):
        reader.text_to_instance("a" * 1_000_001)


@pytest.mark.parametrize(
    "keys, message",
    [({"source_max_tokens": 1}, "`source_max_tokens` is 1"), ({"sorce_field": "a"}, "sorce_field")],
)
def test_bad_keys_are_named(make_reader, keys, message):
    with pytest.raises(ConfigurationError, match=message):
        make_reader(**keys)


def test_a_prefix_is_handed_down_through_archives(make_reader, tiny_config, run_allennlp, tmp_path):
    def train(name, *flags, **model_keys):
        config = tiny_config(tmp_path, metrics=[], **model_keys)
        result = run_allennlp("train", config, "-s", tmp_path / name, *flags)
        assert result.returncode == 0, result.stderr
        return tmp_path / name / "model.tar.gz"

    first = train("first", "-o", json.dumps({"dataset_reader.source_prefix": "say: "}))
    assert make_reader(first, source_prefix="").task.source_prefix == ""
    train("second", model_name=first)
    second = train("second", "--recover", model_name=first)
    first.unlink()
    assert load_archive(second).validation_dataset_reader.task.source_prefix == "say: "
    assert make_reader(second).task.source_prefix == "say: "


def test_evaluate_writes_predictions_beside_references(tiny_archive, run_allennlp, write, tmp_path):
    output = tmp_path / "predictions.jsonl"
    path = write("a\tb\nc\td\n")
    result = run_allennlp("evaluate", tiny_archive, path, "--predictions-output-file", output)
    assert result.returncode == 0, result.stderr
    batch = json.loads(output.read_text(encoding="utf-8"))
    assert [row["references"] for row in batch["metadata"]] == [["b"], ["d"]]
    assert len(batch["predicted_text"]) == 2
