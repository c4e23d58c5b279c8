import gzip
import io
import json
import sys

import pytest
import sacrebleu
import torch

from allennlp_t5heads import T5HeadsModel, T5HeadsPredictor
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import LONG_TEXT
from allennlp_t5heads.tokenization import TextTokenizer
from support.checkpoints import reference_model
from support.texts import PAIRS

SOURCES, TARGETS = (list(side) for side in zip(*PAIRS))


@pytest.fixture(scope="module")
def predictor(tiny_archive):
    return T5HeadsPredictor.load(tiny_archive)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]


def always_saying(checkpoint, token_of, **keys):
    """A predictor whose every output token is the same one."""
    predictor = T5HeadsPredictor.load(checkpoint, **keys)
    bias = torch.zeros(predictor.model.t5.geometry.vocab_size)
    bias[token_of(predictor.model.tokenizer)] = 1e4
    predictor.model.t5.lm_head.register_forward_hook(lambda _, inputs, logits: logits + bias)
    return predictor


def test_score_is_transformers_summed_log_probability(tiny_checkpoint):
    predictor, reference = T5HeadsPredictor.load(tiny_checkpoint), reference_model(tiny_checkpoint)
    expected = []
    for pair in PAIRS[:5]:
        source, target = (torch.tensor([ids]) for ids in predictor.model.tokenizer.encode(pair))
        expected.append(-reference(source, labels=target).loss.item() * target.size(1))
    assert predictor.score(SOURCES[:5], TARGETS[:5], 2) == pytest.approx(expected, rel=1e-4)


def test_generate_keeps_the_order_and_answers_blanks_with_blanks(predictor):
    alone = [predictor.generate([source])[0] for source in SOURCES[:6]]
    assert len(set(alone)) > 1
    assert predictor.generate(["", *SOURCES[:6], " "], batch_size=4) == ["", *alone, ""]
    assert predictor.generate(iter(SOURCES[:6])) == alone
    assert predictor.generate([]) == []


def test_a_prefix_is_applied(tiny_checkpoint):
    plain, prefixed = (T5HeadsPredictor.load(tiny_checkpoint, prefix=p) for p in (None, "de: "))
    assert (
        prefixed.score(["a"], ["b"]) == plain.score(["de: a"], ["b"]) != plain.score(["a"], ["b"])
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.generate("one text"), "list of texts"),
        (lambda p: p.generate(["a", None]), r"texts\[1\] is None"),
        (lambda p: p.generate(["a\ud83d"]), "not valid UTF-8"),
        (lambda p: p.generate(["a"], beam_size=999), "vocabulary has only"),
        (lambda p: p.generate(["a"], beam_size=0), "beam_size is 0"),
        (lambda p: p.generate(["a"], batch_size=0), "batch_size is 0"),
        (lambda p: p.score(["a"], []), "1 sources but 0 targets"),
        (lambda p: p.load_line("plain text"), "--use-dataset-reader"),
        (lambda p: p.classify(["a"]), "needs labels"),
        (lambda p: p.generate(["a", {"text": "b"}]), "In texts, line 2"),
        (lambda p: p.load("unread", template="{a}"), "template is not a key.*source_template"),
    ],
)
def test_mistakes_are_named(predictor, call, message):
    with pytest.raises(InputError, match=message):
        call(predictor)


def test_sentinels_are_hidden_and_the_user_is_told(tiny_checkpoint, caplog):
    def sentinel(tokenizer):
        return max(tokenizer.sentinel_ids)

    hidden = always_saying(tiny_checkpoint, sentinel).generate(["a", "b", ""], max_steps=3)
    assert hidden == ["", "", ""]
    assert "needs fine-tuning" in caplog.text
    assert "2 of 3 outputs were truncated at max_steps (3 tokens)" in caplog.text
    kept = always_saying(tiny_checkpoint, sentinel, keep_sentinels=True)
    assert kept.generate(["a"], max_steps=3)[0].count("<extra_id_") == 3


def test_sentinels_that_fill_a_sources_gaps_are_kept(tiny_checkpoint, caplog):
    predictor = always_saying(tiny_checkpoint, lambda tokenizer: tokenizer.sentinels[0])
    (text,) = predictor.generate(["a <extra_id_0>"], max_steps=2)
    assert text.count("<extra_id_0>") == 2 and "fine-tuning" not in caplog.text
    assert "".join(predictor.stream("a <extra_id_0>", max_steps=2)) == text


def test_a_model_that_learnt_to_write_sentinels_keeps_them(run_allennlp, tiny_config, tmp_path):
    data, run, folder = tmp_path / "data.tsv", tmp_path / "run", tmp_path / "folder"
    data.write_text("the house\tHaus <extra_id_0> das\n")
    paths = json.dumps({"train_data_path": str(data)})
    assert run_allennlp("train", tiny_config(tmp_path), "-s", run, "-o", paths).returncode == 0
    assert run_allennlp("t5heads", "export", run / "model.tar.gz", folder).returncode == 0
    for model in (run, folder):
        predictor = always_saying(model, lambda tokenizer: tokenizer.sentinels[0])
        assert predictor.generate(["a"], max_steps=1) == ["<extra_id_0>"]


def test_load_takes_the_keys_of_a_task(tiny_checkpoint):
    labels = ["kalt", "klein und schön"]
    loaded = T5HeadsPredictor.load(
        tiny_checkpoint, source_template="Review: {text}", target_labels=labels
    )
    plain = T5HeadsPredictor.load(tiny_checkpoint)
    expected = plain.classify([f"Review: {text}" for text in SOURCES], labels)
    assert loaded.classify([{"text": text} for text in SOURCES]) == expected
    best = [max(row, key=row.get) for row in expected]
    assert loaded.generate(SOURCES, max_steps=1) == best


def test_predict_writes_readable_lines_whatever_the_batch(
    run_allennlp, tiny_archive, predictor, tmp_path
):
    sources = [*SOURCES[:5], ""]
    inputs = tmp_path / "inputs.jsonl"
    inputs.write_text("".join(json.dumps({"source": source}) + "\n" for source in sources))
    results = []
    for size in (1, 4):
        output = tmp_path / f"{size}.jsonl"
        arguments = ["--output-file", output, "--batch-size", size, "--silent"]
        assert run_allennlp("predict", tiny_archive, inputs, *arguments).returncode == 0
        results.append(read_json_lines(output))
    for alone, batched, text in zip(*results, predictor.generate(sources)):
        score = pytest.approx(alone["predicted_log_probs"], abs=1e-4)
        assert batched == {**alone, "predicted_log_probs": score}
        assert list(alone)[:3] == ["predicted_text", "predictions", "predicted_log_probs"]
        assert list(alone)[3:] == ["truncated", "source_truncated", "problems"]
        assert alone["predicted_text"] == text
        assert alone["truncated"] == (alone["predictions"][-1] != 1)
    assert predictor.dump_line({"text": "größer 日本"}) == '{"text": "größer 日本"}\n'


def test_evaluate_gives_sacrebleu_of_the_written_predictions(
    run_allennlp, tiny_archive, pairs_file, predictor, tmp_path
):
    written = tmp_path / "predictions.jsonl"
    run_allennlp(
        "predict", tiny_archive, pairs_file, "--use-dataset-reader", "--output-file", written
    )
    texts = [row["predicted_text"] for row in read_json_lines(written)]
    tokens = sum(map(len, predictor.reader.encode_targets(TARGETS)))
    perplexity = torch.tensor(-sum(predictor.score(SOURCES, TARGETS)) / tokens).exp().item()
    for size in (3, 16):
        report = tmp_path / f"{size}.json"
        run_allennlp(
            "evaluate", tiny_archive, pairs_file, "--batch-size", size, "--output-file", report
        )
        metrics = json.loads(report.read_text())
        assert metrics["chrf"] == sacrebleu.corpus_chrf(texts, [TARGETS]).score > 0
        assert metrics["bleu"] == sacrebleu.corpus_bleu(texts, [TARGETS]).score
        assert metrics["perplexity"] == pytest.approx(perplexity, rel=1e-4)


def test_evaluate_reads_a_long_source_whole_without_the_training_loss(
    run_allennlp, tiny_checkpoint, tmp_path, monkeypatch
):
    pairs = [(" ".join(SOURCES * 6), TARGETS[0]), PAIRS[1]]
    reference, encode = reference_model(tiny_checkpoint), TextTokenizer.load(tiny_checkpoint).encode
    sides = [[torch.tensor([ids]) for ids in encode(pair)] for pair in pairs]
    assert sides[0][0].numel() > LONG_TEXT
    total = sum(reference(ids, labels=labels).loss.item() * labels.numel() for ids, labels in sides)
    data, report = tmp_path / "long.tsv", tmp_path / "report.json"
    data.write_text("".join("\t".join(pair) + "\n" for pair in pairs), encoding="utf-8")
    monkeypatch.delattr(T5HeadsModel, "losses")
    run_allennlp(
        "evaluate", tiny_checkpoint, data, "--output-file", report, "-o", '{"model.metrics": []}'
    )
    loss = total / sum(labels.numel() for _, labels in sides)
    assert json.loads(report.read_text())["loss"] == pytest.approx(loss, rel=1e-4)


def test_the_generate_verb_streams_and_never_overwrites(
    run_allennlp, tiny_archive, predictor, tmp_path, monkeypatch
):
    monkeypatch.setattr("allennlp_t5heads.commands.answering.WINDOW_BATCHES", 2)
    lines = [*SOURCES[:4], "", "one\u2028line", *SOURCES[4:7]]
    expected = "".join(text + "\n" for text in predictor.generate(lines, beam_size=1))
    data = "\r\n".join(lines).encode("utf-8-sig")
    inputs, output = tmp_path / "in.txt.gz", tmp_path / "out.txt"
    inputs.write_bytes(gzip.compress(data))
    command = ["t5heads", "generate", tiny_archive, "--beam-size", 1, "--batch-size", 2]

    assert run_allennlp(*command, inputs, "--output", output).returncode == 0
    assert output.read_text(encoding="utf-8") == expected
    again = run_allennlp(*command, inputs, "--output", output)
    assert again.returncode == 1 and "--force" in again.stderr

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert run_allennlp(*command, "-").stdout == expected


def test_the_generate_verb_leaves_nothing_after_a_bad_line(run_allennlp, tiny_archive, tmp_path):
    inputs = tmp_path / "in.txt"
    inputs.write_bytes(b"fine\ncaf\xe9\n")
    result = run_allennlp("t5heads", "generate", tiny_archive, inputs, "--output", tmp_path / "out")
    assert result.returncode == 1 and "in.txt" in result.stderr and "encoding" in result.stderr
    assert list(tmp_path.iterdir()) == [inputs]


def test_evaluate_writes_readable_predictions(run_allennlp, tiny_archive, tmp_path):
    data, written = tmp_path / "data.tsv", tmp_path / "predictions.jsonl"
    data.write_text("size\tGröße\n", encoding="utf-8")
    run_allennlp("evaluate", tiny_archive, data, "--predictions-output-file", written)
    assert "Größe" in written.read_text(encoding="utf-8")


def test_a_wrong_encoding_or_package_ends_in_a_message(run_allennlp, tiny_archive, tmp_path):
    inputs = tmp_path / "in.jsonl"
    inputs.write_bytes(b'{"source": "caf\xe9"}\n')
    assert "is not UTF-8" in run_allennlp("predict", tiny_archive, inputs).stderr
    result = run_allennlp("predict", tiny_archive, inputs, "--include-package", "mistyped")
    assert "--include-package mistyped is neither" in result.stderr
