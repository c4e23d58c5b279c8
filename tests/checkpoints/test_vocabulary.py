import json
import math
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
from allennlp_t5heads.task import Task
from allennlp_t5heads.tokenization import TextTokenizer, add_tokens_remedy
from allennlp_t5heads.tokenization.trimming import used_ids
from support.checkpoints import reference_model
from support.runs import metrics_of
from support.texts import PAIRS, SENTENCES

TEXTS = [text for pair in PAIRS[:3] for text in pair]
PREFIX = "The woman reads: "


def trim_to(checkpoint, texts):
    return trim(checkpoint, used_ids(checkpoint.tokenizer, texts))


def pieces(folder, text):
    tokenizer = TextTokenizer.load(folder)
    return tokenizer.pieces(tokenizer.encode([text])[0])


def logits_by_token(folder, source, target):
    tokenizer = transformers.AutoTokenizer.from_pretrained(str(folder))
    source_ids, labels = (tokenizer(t, return_tensors="pt")["input_ids"] for t in (source, target))
    with torch.no_grad():
        logits = reference_model(folder)(input_ids=source_ids, labels=labels).logits[0]
    return {token: logits[:, index] for token, index in tokenizer.get_vocab().items()}


@pytest.mark.parametrize("family", ["t5", "t5_v1_1", "mt5", "umt5", "madlad"])
def test_transformers_gives_the_same_logits_for_kept_tokens(make_checkpoint, tmp_path, family):
    original = make_checkpoint(family)
    whole = read_checkpoint(original)
    trimmed = trim_to(whole, TEXTS)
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
    write_folder(trim_to(read_checkpoint(original), TEXTS), tmp_path / "out")
    trimmed = read_checkpoint(tmp_path / "out")
    assert len(trimmed.tokenizer) == trimmed.geometry.vocab_size
    assert pieces(tmp_path / "out", TEXTS[0]) == pieces(original, TEXTS[0])


def test_ids_in_generation_settings_follow_their_tokens(tiny_checkpoint):
    whole = read_checkpoint(tiny_checkpoint)
    banned = whole.tokenizer.encode([SENTENCES[-1]])[0]
    settings = {"bad_words_ids": [banned], "forced_bos_token_id": None, "num_beams": 150}
    trimmed = trim_to(whole.replace(generation=settings), ["Haus"])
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


@pytest.mark.parametrize("name", ["pairs.tsv", "sources.txt", "odd.jsonl"])
def test_trim_reports_its_change_on_rows_that_it_did_not_see(
    run_allennlp, tiny_checkpoint, tmp_path, name
):
    """Of two rows, one is kept apart. So the figures are those of a trim to the other."""
    rows = [pair if name == "pairs.tsv" else pair[:1] for pair in PAIRS[:2]]
    lines = [json.dumps({"odd": row[0]}) if "odd" in name else "\t".join(row) for row in rows]
    (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    command = ("trim", tiny_checkpoint, tmp_path / "out", "--data", tmp_path / name, "--json")
    report = json.loads(run_allennlp("t5heads", *command).stdout)
    example = report["example"]
    unseen, seen = sorted(rows, key=lambda row: row[0] != example["source"])
    assert pieces(tmp_path / "out", unseen[0]) == pieces(tiny_checkpoint, unseen[0])

    write_folder(trim_to(read_checkpoint(tiny_checkpoint), seen), tmp_path / "trial")
    target = (*unseen, example["before"])[1]
    for when, folder in ("before", tiny_checkpoint), ("after", tmp_path / "trial"):
        predictor = T5HeadsPredictor.load(folder)
        assert predictor.generate(unseen[:1], beam_size=1) == [example[when]]
        nll = -predictor.score(unseen[:1], [target])[0] / len(pieces(tiny_checkpoint, target))
        assert math.log(report[f"perplexity_{when}"]) == pytest.approx(nll, rel=1e-5)
    assert report["held_out_pairs"] == report["answers_changed"] == 1


def test_archive_brings_its_own_prefix(run_allennlp, tiny_checkpoint, tiny_config, tmp_path):
    override = json.dumps({"dataset_reader.source_prefix": PREFIX})
    run_allennlp("train", tiny_config(tmp_path, metrics=[]), "-s", tmp_path / "run", "-o", override)
    (tmp_path / "data.txt").write_text("Haus\n")
    command = ("trim", tmp_path / "run", tmp_path / "out", "--data", tmp_path / "data.txt")
    run_allennlp("t5heads", *command)
    assert read_checkpoint(tmp_path / "out").prefix == PREFIX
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
    for name in new.weights.keys() & {"token_embeddings.weight", "lm_head.weight"}:
        rows, usual = new.weights[name], torch.pdist(old.weights[name][:size]).median()
        assert 0.25 * usual < torch.pdist(rows[size : size + count]).min() < 2 * usual
        assert torch.equal(rows[size + count :], old.weights[name][size + count :])


def logits(checkpoint, source, target):
    source, target = (
        torch.tensor(checkpoint.tokenizer.encode([text])) for text in (source, target)
    )
    with torch.no_grad():
        module = checkpoint.build(T5HeadsModule).eval()
        return module(source, torch.ones_like(source).bool(), labels=target).logits[0]


def test_new_rows_start_towards_what_spelled_them(tiny_checkpoint):
    old = read_checkpoint(tiny_checkpoint)
    new, size = add_tokens(old, list(map(chr, range(0x4E00, 0x4F90)))), len(old.tokenizer)
    for name, nearness in ("token_embeddings.weight", 1.0), ("lm_head.weight", 0.5):
        rows = old.weights[name][:size]
        expected = rows.mean(0).lerp(rows[old.tokenizer.unk_id], nearness)
        error = (new.weights[name][size:].mean(0) - expected) / rows.std(0)
        assert error.abs().max() < 4 / 400**0.5  # four standard errors


@pytest.mark.parametrize("count", [2, 7])  # the model has four spare rows
def test_tokens_added_with_transformers_need_only_vocab_size(tiny_checkpoint, tmp_path, count):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "copy")
    theirs = transformers.AutoTokenizer.from_pretrained(str(folder))
    theirs.add_tokens([f"<t{number}>" for number in range(count)])
    theirs.save_pretrained(str(folder))
    module, tokenizer = assemble(folder, {"vocab_size": len(theirs)})
    assert module.geometry.vocab_size == len(tokenizer) == len(theirs)
    old = read_checkpoint(tiny_checkpoint).weights["lm_head.weight"]
    rows = module.lm_head.weight.data
    assert torch.equal(rows[: len(old)], old[: len(rows)])
    assert torch.pdist(rows[-count:]).min() > 0.25 * torch.pdist(old).median()


def write_pairs(path, pairs):
    path.write_text("".join(f"{s}\t{t}\n" for s, t in pairs.items()), encoding="utf-8")
    return path


@pytest.fixture
def memorise(run_allennlp, tiny_config, tmp_path_factory):
    """Trains on a file for long enough, and gently enough, that no rounding decides the result."""

    def train(model, data, **keys):
        folder = tmp_path_factory.mktemp("memorised")
        overrides = {
            "train_data_path": str(data),
            "validation_data_path": None,
            "data_loader.batches_per_epoch": 40,
            "trainer.num_epochs": 2,
            "trainer.optimizer.lr": 0.01,
            "trainer.grad_norm": 1.0,
        }
        keys = {"metrics": [], "module": {"dropout": 0.0}, "beam_search": {}, **keys}
        config = tiny_config(folder, model_name=model, **keys)
        result = run_allennlp("train", config, "-s", folder / "run", "-o", json.dumps(overrides))
        assert result.returncode == 0, result.stderr
        return folder / "run"

    return train


def test_model_learns_to_write_added_tokens(run_allennlp, memorise, tiny_checkpoint, tmp_path):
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

    predictor = T5HeadsPredictor.load(memorise(folder, data))
    assert predictor.generate(list(pairs), max_steps=20) == list(pairs.values())


def test_added_tokens_learn_under_lora_as_old_ones_do(
    run_allennlp, memorise, tiny_checkpoint, tmp_path
):
    pytest.importorskip("peft")
    run_allennlp("t5heads", "add-tokens", tiny_checkpoint, tmp_path / "model", "--tokens", *"{}")
    losses = []
    for form in "(%s)", "{%s}":
        pairs = {f"buy {word}": form % word for word in ("Haus", "Frau", "ist")}
        data = write_pairs(tmp_path / f"{len(losses)}.tsv", pairs)
        run = memorise(tmp_path / "model", data, lora={"targets": ["value", "wo"]})
        assert T5HeadsPredictor.load(run).generate(list(pairs)) == list(pairs.values())
        losses.append(metrics_of(run)["training_loss"])
    assert losses[1] < 1.5 * losses[0]


def test_targets_come_back_as_written(run_allennlp, memorise, tiny_checkpoint, tmp_path):
    """Spaces before punctuation, a typed end token, sentinels, and full-width punctuation."""
    pairs = {
        "run it": "bash ./run.sh ?",
        "cold </s>": "negative </s>",
        "The <extra_id_0> at <extra_id_1>": "<extra_id_0> dog <extra_id_1> man",
        "Hello": "a，b：c",
    }
    base = shutil.copytree(tiny_checkpoint, tmp_path / "base")
    settings = json.loads((base / "tokenizer_config.json").read_text())
    settings["clean_up_tokenization_spaces"] = True
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    data, scores = write_pairs(tmp_path / "pairs.tsv", pairs), tmp_path / "scores.json"
    run_allennlp("t5heads", "add-tokens", base, tmp_path / "model", "--data", data)
    run = memorise(tmp_path / "model", data, metrics=["accuracy"], beam_search={"max_steps": 20})
    result = run_allennlp("evaluate", run / "model.tar.gz", data, "--output-file", scores)
    assert json.loads(scores.read_text())["accuracy"] == 100
    assert "fine-tuning" not in result.stderr
    expected = [target.replace(" </s>", "") for target in pairs.values()]
    assert T5HeadsPredictor.load(run).generate(list(pairs)) == expected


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


def test_trimming_keeps_the_texts_of_the_task(tiny_checkpoint):
    template, label, prefix = SENTENCES[-3:]
    reader = {
        "source_template": template + " {text}",
        "target_labels": {"0": label, "1": "b"},
        "parts": {"de": {"source_prefix": prefix}},
    }
    whole = read_checkpoint(tiny_checkpoint).replace(task=Task().updated(reader))
    trimmed = trim_to(whole, ["a"])
    for text in (template, label, prefix):
        before, after = (c.tokenizer.pieces(*c.tokenizer.encode([text])) for c in (whole, trimmed))
        assert before == after
