"""Patterns, lists and named parts, and AllenNLP's `interleaving` reader over ours."""

import json
from collections import Counter

import pytest
from allennlp.common import Params
from allennlp.data import DatasetReader
from allennlp.data.dataset_readers import InterleavingDatasetReader
from allennlp.data.dataset_readers.dataset_reader import DistributedInfo, WorkerInfo

from allennlp_t5heads.data.paths import files_of
from allennlp_t5heads.errors import InputError
from support.readers import make_loader

PARTS = {"big": {"source_prefix": "a: "}, "small": {"source_prefix": "b: ", "source_field": "q"}}


@pytest.fixture
def data(write):
    small = "".join(json.dumps({"q": f"s{n}", "target": "y"}) + "\n" for n in range(4))
    big = "".join(f"b{n}\tx\n" for n in range(25))
    return {"big": write(big, "big.tsv"), "small": write(small, "small.jsonl")}


def sources(instances):
    return [instance.source for instance in instances if not instance["metadata"]["filler"]]


def test_patterns_and_lists(make_reader, write, tmp_path):
    files = [write(f"{name}\tx\nlost\t\n", f"{name}.tsv") for name in ("a", "b", "c[1]")]
    reader = make_reader()
    assert sources(reader.read(tmp_path / "?.tsv")) == ["a", "b"]
    assert sources(reader.read(json.dumps([files[2], str(tmp_path / "a*")]))) == ["c[1]", "a"]
    assert f"{files[0]} line 2, {files[1]} line 2" in str(reader.summarize(files[:2])[0])
    with pytest.raises(InputError, match=r"\*.csv matches no file"):
        next(reader.read([files[0], tmp_path / "*.csv"]))


@pytest.mark.parametrize("pattern", ["p?", "p*", "p*.en"])
def test_a_pattern_of_parallel_files(make_reader, write, tmp_path, pattern):
    files = [write(name, name) for name in ("p1.en", "p1.de", "p2.en", "p2.de")]
    keys = {"source_suffix": ".en", "target_suffix": ".de"}
    pairs = make_reader(**keys).pairs(tmp_path / pattern)
    assert [pair[:2] for pair in pairs] == [("p1.en", ["p1.de"]), ("p2.en", ["p2.de"])]
    for config in (keys, {"parts": {"de": keys}}, {"readers": {"de": keys}}):
        assert set(files_of({"de": [str(tmp_path / pattern), "absent"]}, config)) == set(files)


def test_each_part_has_its_own_keys_and_is_spread_over_the_epoch(make_reader, data):
    reader = make_reader(parts=PARTS)
    instances = list(reader.read(Params(data)))
    assert len(instances) == len(set(sources(instances))) == 29
    small = [n for n, instance in enumerate(instances) if instance["metadata"]["part"] == "small"]
    assert small == [3, 10, 18, 25]
    expected = reader.tokenizer.encode(["a: b0", "b: s0"])
    assert [list(instances[n]["source_tokens"].token_ids) for n in (0, 3)] == expected
    records = [{"part": "big", "source": "b0"}, {"part": "small", "q": "s0"}]
    assert reader.encode_sources(records) == expected


def test_temperature_repeats_small_parts_in_training_alone(make_reader, data):
    reader = make_reader(parts=PARTS, mixing_temperature=2)
    counts = Counter(sources(reader.read(data)))
    # The square roots of 25 and 4 are as 25 to 10.
    assert [counts[f"s{n}"] for n in range(4)] == [2, 3, 2, 3] and sum(counts.values()) == 35
    assert len(list(reader.for_evaluation().read(data))) == 29


def test_a_mixture_is_shared_evenly_among_ranks_and_workers(make_reader, data):
    reader = make_reader(parts=PARTS, mixing_temperature=2)
    whole, shares = sorted(sources(reader.read(data))), []
    loader = make_loader(reader, data, batch_size=4, max_instances_in_memory=8, num_workers=2)
    assert sorted(row["source"] for batch in loader for row in batch["metadata"]) == whole
    for worker in range(2):
        for rank in range(2):
            reader._set_distributed_info(DistributedInfo(2, rank))
            reader._set_worker_info(WorkerInfo(2, worker))
            shares.append(list(reader.read(data)))
    assert list(map(len, shares)) == [9] * 4 and sorted(sources(sum(shares, []))) == whole


def test_missing_and_unknown_parts(make_reader, data):
    reader = make_reader(parts=PARTS)
    with pytest.raises(InputError, match="part 'small'.*no data"):
        next(reader.read({"big": data["big"]}))
    with pytest.raises(InputError, match="part 'small' has no data"):
        next(reader.read({**data, "small": []}))
    with pytest.raises(InputError, match="no part 'bgi'. The parts are big, small"):
        reader.text_to_instance({"part": "bgi", "source": "a"})
    assert len(list(reader.for_evaluation().read({"big": data["big"]}))) == 25
    with pytest.raises(InputError, match="no part 'bgi'"):
        next(reader.for_evaluation().read({"bgi": data["big"]}))
    with pytest.raises(InputError, match="big.tsv, line 1: .*know the part, one of big, small"):
        next(reader.for_evaluation().read(data["big"]))


def test_a_text_is_in_the_only_part_or_in_the_one_whose_prefix_it_has(make_reader):
    pair = make_reader(parts=PARTS).to_pair("b: text")
    assert (pair.source, pair.part) == ("text", "small")
    reader = make_reader(parts={"only": {"source_prefix": "a: "}})
    texts = ["text", "a: text", {"source": "text"}]
    assert reader.encode_sources(texts) == reader.tokenizer.encode(["a: text"] * 3)


def test_training_data_may_name_a_part_without_keys(make_reader, data):
    reader = make_reader(parts={"small": PARTS["small"]}).with_parts_of(data)
    assert Counter(pair.part for pair in reader.pairs(data)) == {"big": 25, "small": 4}


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", "part,source,q,target\nsmall,,one,x\nbig,two,,y\n"),
        (
            "a.jsonl",
            '{"part": "small", "q": "one", "target": "x"}\n'
            '{"part": "big", "source": "two", "target": "y"}\n',
        ),
    ],
)
def test_rows_name_their_parts_in_every_role(make_reader, write, name, text):
    reader = make_reader(parts=PARTS)
    for own in (reader, reader.for_evaluation(), reader.for_prediction()):
        ids = [list(row["source_tokens"].token_ids) for row in own.read(write(text, name))]
        assert ids == reader.tokenizer.encode(["b: one", "a: two"])
        with pytest.raises(InputError, match=r"line \d: There is no part 'bgi'"):
            next(own.read(write(text.replace("big", "bgi"), "b" + name)))


def interleaving(model, **keys):
    readers = {n: {"type": "t5heads", "model_name": str(model), **own} for n, own in PARTS.items()}
    return {"type": "interleaving", "readers": readers, **keys}


def test_interleaving_keeps_its_schemes_and_shards_once(tiny_checkpoint, data):
    reader = DatasetReader.from_params(Params(interleaving(tiny_checkpoint)))
    reader._set_distributed_info(DistributedInfo(2, 1))
    assert sources(reader.read(json.dumps(data)))[:6] == ["s0", "s1", "s2", "s3", "b5", "b7"]
    keys = interleaving(tiny_checkpoint, scheme="all_at_once", max_instances=26)
    instances = DatasetReader.from_params(Params(keys)).read(data)
    assert [instance["dataset"].metadata for instance in instances] == ["big"] * 25 + ["small"]
    others = Params({"type": "interleaving", "readers": {"a": {"type": "sequence_tagging"}}})
    assert type(DatasetReader.from_params(others)) is InterleavingDatasetReader


@pytest.mark.parametrize("kind", ["parts", "interleaving"])
def test_parts_train_score_and_predict(
    kind, tiny_checkpoint, tiny_config, run_allennlp, data, write, tmp_path
):
    path = tiny_config(tmp_path, metrics=["accuracy"])
    config = {**json.loads(path.read_text()), "train_data_path": data, "validation_data_path": data}
    config["dataset_reader"].update(parts=PARTS, mixing_temperature=2)
    if kind == "interleaving":
        config["dataset_reader"] = interleaving(tiny_checkpoint)
    path.write_text(json.dumps(config))
    result = run_allennlp("train", path, "-s", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    log = (tmp_path / "run" / "out.log").read_text(encoding="utf-8")
    assert log.count("Mixing draws 10 pairs") == (kind == "parts")
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert {f"validation_{part}accuracy" for part in ("", "big_", "small_")} <= metrics.keys()

    archive, scores = tmp_path / "run" / "model.tar.gz", tmp_path / "scores.json"
    run_allennlp("evaluate", archive, json.dumps(data), "--output-file", scores)
    perplexity = json.loads(scores.read_text())["perplexity"]
    assert perplexity == pytest.approx(metrics["validation_perplexity"])
    lines = write('{"part": "small", "q": "a"}\n{"source": "b: a"}\n', "in.jsonl")
    run_allennlp("predict", archive, lines, "--output-file", tmp_path / "out.jsonl", "--silent")
    named, by_hand = map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines())
    assert named["predicted_log_probs"] == by_hand["predicted_log_probs"]
