import json
import shutil

import pytest
import torch
import transformers

from allennlp_t5heads.checkpoints.trim import trim_checkpoint
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer
from support.checkpoints import reference_model
from support.texts import PAIRS

TEXTS = [text for pair in PAIRS[:3] for text in pair]
PREFIX = "The woman reads: "


def pieces(folder, text):
    tokenizer = TextTokenizer.load(folder)
    return tokenizer.pieces(tokenizer.encode([text])[0])


def logits_by_token(folder, source, target):
    tokenizer = transformers.AutoTokenizer.from_pretrained(str(folder))
    source_ids, labels = (tokenizer(t, return_tensors="pt")["input_ids"] for t in (source, target))
    with torch.no_grad():
        logits = reference_model(folder)(input_ids=source_ids, labels=labels).logits[0]
    return {token: logits[:, index] for token, index in tokenizer.get_vocab().items()}


@pytest.mark.classic
@pytest.mark.parametrize("family", ["t5", "t5_v1_1", "mt5", "umt5", "madlad"])
def test_transformers_gives_the_same_logits_for_kept_tokens(make_checkpoint, tmp_path, family):
    original = make_checkpoint(family)
    report = trim_checkpoint(str(original), tmp_path, TEXTS)
    before, after = (logits_by_token(folder, *PAIRS[2]) for folder in (original, tmp_path))
    assert len(after) == report.vocab_size_after < len(before)
    for token, logits in after.items():
        torch.testing.assert_close(logits, before[token])

    model = reference_model(tmp_path)
    assert model.config.eos_token_id == TextTokenizer.load(tmp_path).eos_id
    assert report.parameters_after == model.num_parameters()
    dropped = report.vocab_size_before - report.vocab_size_after
    matrices = 1 if family == "t5" else 2
    assert report.parameters_before - report.parameters_after == dropped * 32 * matrices


def test_sentinels_without_embeddings_are_left_out(make_checkpoint, tmp_path):
    original = shutil.copytree(make_checkpoint("mt5"), tmp_path / "original")
    (original / "tokenizer_config.json").write_text('{"extra_ids": 100}')
    report = trim_checkpoint(str(original), tmp_path / "out", TEXTS)
    assert len(TextTokenizer.load(tmp_path / "out")) == report.vocab_size_after
    assert pieces(tmp_path / "out", TEXTS[0]) == pieces(original, TEXTS[0])


def test_prefix_keeps_its_tokens(run_allennlp, tiny_checkpoint, tmp_path):
    data = tmp_path / "data.txt"
    data.write_text("Haus\n")
    command = ("t5heads", "trim", tiny_checkpoint, tmp_path / "out", "--data", data)
    expected = pieces(tiny_checkpoint, PREFIX + "Haus")

    assert "% fewer" in run_allennlp(*command).stdout
    assert pieces(tmp_path / "out", PREFIX + "Haus") != expected
    assert "already exists" in run_allennlp(*command, "--prefix", PREFIX).stderr
    report = json.loads(run_allennlp(*command, "--prefix", PREFIX, "--force", "--json").stdout)
    assert pieces(tmp_path / "out", PREFIX + "Haus") == expected
    assert report["vocab_size_after"] == len(TextTokenizer.load(tmp_path / "out"))


def test_archive_brings_its_own_prefix(run_allennlp, tiny_checkpoint, tiny_config, tmp_path):
    override = json.dumps({"dataset_reader.source_prefix": PREFIX})
    run_allennlp("train", tiny_config(tmp_path, metrics=[]), "-s", tmp_path / "run", "-o", override)
    report = trim_checkpoint(str(tmp_path / "run" / "model.tar.gz"), tmp_path / "out", ["Haus"])
    assert report.source_prefix == PREFIX
    assert pieces(tmp_path / "out", PREFIX + "Haus") == pieces(tiny_checkpoint, PREFIX + "Haus")


@pytest.mark.parametrize(
    "family, text, message", [("byt5", "Haus", "256 bytes"), ("t5", "\n", "no text")]
)
def test_refusal_writes_nothing(run_allennlp, make_checkpoint, tmp_path, family, text, message):
    data = tmp_path / "data.txt"
    data.write_text(text)
    result = run_allennlp(
        "t5heads", "trim", make_checkpoint(family), tmp_path / "out", "--data", data
    )
    assert result.returncode == 1 and message in result.stderr
    assert list(tmp_path.iterdir()) == [data]
