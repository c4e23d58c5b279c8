import json
import shlex
import shutil

import pytest
import torch
import transformers

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.checkpoints import read_checkpoint, write_archive, write_folder
from allennlp_t5heads.checkpoints.vocabulary import add_tokens, trim
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.predictor import T5HeadsPredictor
from allennlp_t5heads.t5_module import T5HeadsModule
from allennlp_t5heads.tokenization import TextTokenizer, add_tokens_remedy
from support.checkpoints import reference_model
from support.texts import PAIRS, SENTENCES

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
    whole = read_checkpoint(original)
    trimmed, _ = trim(whole, TEXTS)
    write_folder(trimmed, tmp_path)
    whole.tokenizer.save(shutil.copytree(original, tmp_path / "original"))
    before, after = (logits_by_token(f, *PAIRS[2]) for f in (tmp_path / "original", tmp_path))
    assert len(after) == trimmed.geometry.vocab_size < len(before)
    for token, logits in after.items():
        torch.testing.assert_close(logits, before[token])
    assert reference_model(tmp_path).config.eos_token_id == TextTokenizer.load(tmp_path).eos_id


def test_sentinels_without_embeddings_are_left_out(make_checkpoint, tmp_path):
    original = shutil.copytree(make_checkpoint("mt5"), tmp_path / "original")
    (original / "tokenizer_config.json").write_text('{"extra_ids": 100}')
    write_folder(trim(read_checkpoint(original), TEXTS)[0], tmp_path / "out")
    trimmed = read_checkpoint(tmp_path / "out")
    assert len(trimmed.tokenizer) == trimmed.geometry.vocab_size
    assert pieces(tmp_path / "out", TEXTS[0]) == pieces(original, TEXTS[0])


def test_ids_in_generation_settings_follow_their_tokens(tiny_checkpoint):
    whole = read_checkpoint(tiny_checkpoint)
    banned = whole.tokenizer.encode([SENTENCES[-1]])[0]
    settings = {"bad_words_ids": [banned], "forced_bos_token_id": None, "num_beams": 150}
    trimmed, _ = trim(whole.replace(generation=settings), ["Haus"])
    (renumbered,) = trimmed.generation["bad_words_ids"]
    assert trimmed.tokenizer.pieces(renumbered) == whole.tokenizer.pieces(banned)
    assert trimmed.generation == {**settings, "bad_words_ids": [renumbered]} != settings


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
    (tmp_path / "data.txt").write_text("Haus\n")
    command = ("trim", tmp_path / "run", tmp_path / "out", "--data", tmp_path / "data.txt")
    assert repr(PREFIX) in run_allennlp("t5heads", *command).stdout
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


def test_pruned_model_stays_pruned_in_an_archive(
    run_allennlp, tiny_checkpoint, pairs_file, tmp_path
):
    whole = read_checkpoint(tiny_checkpoint)
    geometry = whole.geometry.replace(kept_heads={"cross": [[0], [1, 2]]}, share_embeddings=False)
    write_archive(whole.with_module(EncoderDecoder.from_geometry(geometry)), tmp_path / "0.tar.gz")
    paths = [tmp_path / f"{step}.tar.gz" for step in range(3)]
    run_allennlp("t5heads", "add-tokens", *paths[:2], "--tokens", *"{}[]<>")
    run_allennlp("t5heads", "trim", *paths[1:], "--data", pairs_file)
    result = T5HeadsPredictor.load(str(paths[2]))
    assert read_checkpoint(paths[2]).geometry.kept_heads == geometry.kept_heads
    assert read_checkpoint(paths[2]).tokenizer.unrepresentable("{}[]<>|") == "|"
    assert len(result.generate(TEXTS, max_steps=3)) == len(TEXTS)


@pytest.mark.classic
@pytest.mark.parametrize("family", ["t5", "t5_v1_1", "mt5", "byt5"])
@pytest.mark.parametrize("count", [2, 7])
def test_new_tokens_take_spare_rows_and_old_answers_stay(make_checkpoint, family, count):
    old = read_checkpoint(make_checkpoint(family))
    tokens = [f"<t{number}>" for number in range(count)]
    new = add_tokens(old, tokens)
    size = len(old.tokenizer)
    assert [new.tokenizer.spec.ids[token] for token in tokens] == list(range(size, size + count))
    assert new.geometry.vocab_size == max(old.geometry.vocab_size, size + count)
    assert new.tokenizer.encode(SENTENCES) == old.tokenizer.encode(SENTENCES)
    before, after = (logits(checkpoint, *PAIRS[0]) for checkpoint in (old, new))
    torch.testing.assert_close(after[:, :size], before[:, :size])
    mean = before[:, :size].mean(-1, keepdim=True)
    torch.testing.assert_close(after[:, size : size + count], mean.expand(-1, count))


def logits(checkpoint, source, target):
    source, target = (
        torch.tensor(checkpoint.tokenizer.encode([text])) for text in (source, target)
    )
    with torch.no_grad():
        module = checkpoint.build(T5HeadsModule).eval()
        return module(source, torch.ones_like(source).bool(), labels=target).logits[0]


def test_source_with_a_new_character_reads_as_before(tiny_checkpoint):
    old = read_checkpoint(tiny_checkpoint)
    before, after = (logits(c, "Das {Haus", "ist") for c in (old, add_tokens(old, ["{"])))
    size = len(old.tokenizer)
    torch.testing.assert_close(after[:, :size], before[:, :size])


@pytest.mark.classic
@pytest.mark.parametrize("count", [2, 7])  # the model has four spare rows
def test_tokens_added_with_transformers_need_only_vocab_size(tiny_checkpoint, tmp_path, count):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "copy")
    theirs = transformers.AutoTokenizer.from_pretrained(str(folder))
    theirs.add_tokens([f"<t{number}>" for number in range(count)])
    theirs.save_pretrained(str(folder))
    module, tokenizer = assemble(folder, {"vocab_size": len(theirs)})
    assert module.geometry.vocab_size == len(tokenizer) == len(theirs)
    old = read_checkpoint(tiny_checkpoint).weights["lm_head.weight"]
    expected = torch.cat([old, old.mean(0).expand(3, -1)])[: len(theirs)]
    torch.testing.assert_close(module.lm_head.weight.data, expected)


def test_model_learns_to_write_added_tokens(run_allennlp, tiny_checkpoint, tiny_config, tmp_path):
    pairs = {"Haus": '{"a": 1} <sep> 中', "Frau": "<hl>b<hl>\nc"}
    data, folder = tmp_path / "pairs.jsonl", tmp_path / "extended"
    data.write_text(
        "".join(json.dumps({"source": s, "target": t}) + "\n" for s, t in pairs.items())
    )
    tokens = ("--tokens", "<sep>", "<hl>", r"\n", "a")
    result = run_allennlp(
        "t5heads", "add-tokens", tiny_checkpoint, folder, *tokens, "--data", data, "--json"
    )
    report = json.loads(result.stdout)
    assert list(report["added"]) == ["<sep>", "<hl>", "\n", "{", "}", "中"]
    assert report["already_present"] == ["a"]

    overrides = {
        "train_data_path": str(data),
        "validation_data_path": None,
        "trainer.num_epochs": 30,
        "trainer.optimizer.lr": 0.02,
    }
    config = tiny_config(tmp_path, model_name=folder, metrics=[], module={"dropout": 0.0})
    run_allennlp("train", config, "-s", tmp_path / "run", "-o", json.dumps(overrides))
    predictor = T5HeadsPredictor.load(str(tmp_path / "run" / "model.tar.gz"))
    assert predictor.generate(list(pairs), max_steps=20) == list(pairs.values())


@pytest.mark.parametrize(
    "arguments, message", [([], "Say what to add"), (["--tokens", "a b"], "no space")]
)
def test_add_tokens_refuses(run_allennlp, tiny_checkpoint, tmp_path, arguments, message):
    result = run_allennlp("t5heads", "add-tokens", tiny_checkpoint, tmp_path / "out", *arguments)
    assert result.returncode == 1 and message in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_printed_remedy_cures(run_allennlp, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = add_tokens_remedy(str(tiny_checkpoint), "{`$\n").split("run `")[1].rpartition("`")[0]
    assert "\n" not in command
    run_allennlp(*shlex.split(command)[1:])
    tokenizer = TextTokenizer.load("extended")
    assert tokenizer.decode(tokenizer.encode(["a{`\n$"])) == ["a{`\n$"]


def test_trimming_keeps_the_texts_of_an_archives_reader(tiny_checkpoint):
    template, label, prefix = SENTENCES[-3:]
    reader = {
        "source_template": template + " {text}",
        "target_labels": {"0": label},
        "parts": {"de": {"source_prefix": prefix}},
    }
    whole = read_checkpoint(tiny_checkpoint).replace(config={"dataset_reader": reader})
    trimmed, _ = trim(whole, ["a"])
    for text in (template, label, prefix):
        before, after = (c.tokenizer.pieces(*c.tokenizer.encode([text])) for c in (whole, trimmed))
        assert before == after
