"""`rank`, `prune` and `resize`, and what the other commands make of their archives."""

import json
import shutil

import pytest
import torch

from allennlp_t5heads import Examples, T5HeadsPredictor, rank_heads, read_checkpoint
from allennlp_t5heads.compat.serialization import load_tensors
from support.checkpoints import reference_model
from support.commands import run_allennlp
from support.runs import assert_same_weights, metrics_of, trained
from support.texts import PAIRS

SOURCES = [source for source, _ in PAIRS[:6]]
HEADS = ["encoder:0:0", "decoder:0:1", "decoder:1:0", "decoder:1:2", "cross:1:1"]
KEPT = {"encoder": [[1, 2], [0, 1, 2]], "decoder": [[0, 2], [1]], "cross": [[0, 1, 2], [0, 2]]}


def verb(*arguments):
    result = run_allennlp("t5heads", *arguments)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def our_ids(model):
    outputs = T5HeadsPredictor.load(model).search(SOURCES, beam_size=1, max_steps=8)
    return [output.tokens for (output,) in outputs]


def transformers_ids(folder, prefix=""):
    model, tokenizer = reference_model(folder), read_checkpoint(folder).tokenizer
    spare = [[index] for index in range(len(tokenizer), model.config.vocab_size)]
    search = dict(num_beams=1, max_new_tokens=8, bad_words_ids=spare or None)
    rows = tokenizer.encode([prefix + source for source in SOURCES])
    return [model.generate(torch.tensor([ids]), **search)[0, 1:].tolist() for ids in rows]


@pytest.fixture(scope="module")
def pruning(tiny_checkpoint, pairs_file, tmp_path_factory):
    archive = tmp_path_factory.mktemp("pruned") / "pruned.tar.gz"
    flags = ["--data", pairs_file, "--prefix", "The ", "--json", "--heads", *HEADS]
    return archive, verb("prune", tiny_checkpoint, archive, *flags)


@pytest.fixture(scope="module")
def resized(tiny_archive, pairs_file, tmp_path_factory):
    """A resized archive, and its export."""
    folder = tmp_path_factory.mktemp("resized")
    verb("resize", tiny_archive, folder / "a.tar.gz", "--data", pairs_file, "--head-size", 5)
    verb("export", folder / "a.tar.gz", folder / "export")
    return folder / "a.tar.gz", folder / "export"


def test_rank_lists_and_draws_every_head(pruning, pairs_file, tmp_path):
    checkpoint = read_checkpoint(pruning[0])
    expected = rank_heads(checkpoint, Examples(checkpoint, PAIRS))
    report = verb("rank", pruning[0], pairs_file, "--json", "--plot", tmp_path / "rank.svg")

    assert report["heads"] == [
        {"site": site, "layer": layer, "head": head, "importance": pytest.approx(importance)}
        for (site, layer, head), importance in expected.items()
    ]
    assert "white: pruned" in (tmp_path / "rank.svg").read_text(encoding="utf-8")
    assert verb("rank", pruning[0], pairs_file).split("\n")[1].startswith(str(next(iter(expected))))


def test_prune_reports_on_pairs_that_it_did_not_calibrate_on(pruning, tiny_checkpoint):
    archive, report = pruning
    old, new = read_checkpoint(tiny_checkpoint).with_prefix("The "), read_checkpoint(archive)
    held_out = Examples(old, PAIRS).split()[1]

    assert (new.geometry.kept_heads, new.prefix) == (KEPT, "The ")
    assert ["{site}:{layer}:{head}".format(**head) for head in report["removed"]] == HEADS
    assert (report["calibration_pairs"], report["held_out_pairs"]) == (12, 4)
    for side, checkpoint, cached_heads in ("before", old, 12), ("after", new, 8):
        assert report[f"parameters_{side}"] == checkpoint.num_parameters
        assert report[f"cache_bytes_{side}"] == cached_heads * (8 + 8) * 4
        assert report[f"perplexity_{side}"] == pytest.approx(held_out.perplexity(checkpoint))


def test_a_pruned_model_decodes_as_its_export_does_in_transformers(pruning, tmp_path):
    verb("export", pruning[0], tmp_path / "export")
    assert our_ids(pruning[0]) == transformers_ids(tmp_path / "export", "The ")


def test_a_resized_export_is_an_ordinary_t5_with_our_text(resized):
    archive, export = resized
    assert json.loads((export / "config.json").read_text())["d_kv"] == 5
    assert our_ids(archive) == transformers_ids(export)


def test_a_pruned_model_trains_recovers_and_averages(pruning, pairs_file, tmp_path):
    keys = {"trainer.num_epochs": 2, "model.metrics": [], "trainer.optimizer.lr": 0.01}
    run = trained(tmp_path / "run", pruning[0], pairs_file, keys)
    assert metrics_of(run)["best_epoch"] == 1

    killed = shutil.copytree(run, tmp_path / "killed")
    for file in [*killed.glob("*_e2_*"), *killed.glob("metrics*"), killed / "model.tar.gz"]:
        file.unlink()
    trained(killed, pruning[0], pairs_file, keys, "--recover")
    assert_same_weights(killed / "model_state_e2_b0.th", run / "model_state_e2_b0.th")

    verb("average", run, tmp_path / "mean.tar.gz", "--last", 2)
    mean, name = (
        read_checkpoint(tmp_path / "mean.tar.gz"),
        "decoder.blocks.1.layer.0.self_attention",
    )
    epochs = [load_tensors(run / f"model_state_e{n}_b0.th")[f"t5.{name}.key.weight"] for n in "12"]
    assert mean.geometry.kept_heads == KEPT and epochs[0].shape == (8, 32)
    torch.testing.assert_close(mean.weights[f"{name}.key.weight"], sum(epochs) / 2)


def test_a_geometry_from_jsonnet_trains_from_scratch(tiny_checkpoint, pairs_file, tmp_path):
    keys = {
        "model.load_weights": False,
        "model.module": {"kept_heads": KEPT},
        "model.metrics": [],
        "trainer.num_epochs": 1,
    }
    checkpoint = read_checkpoint(trained(tmp_path / "run", tiny_checkpoint, pairs_file, keys))
    assert checkpoint.geometry.kept_heads == KEPT
    assert read_checkpoint(tiny_checkpoint).num_parameters - checkpoint.num_parameters == 5 * 1024


def test_operations_chain_with_each_other_and_with_trim(pruning, pairs_file, tmp_path):
    narrow, trimmed, last = (tmp_path / f"{name}.tar.gz" for name in ("a", "b", "c"))
    (tmp_path / "sources.txt").write_text("\n".join(SOURCES))
    verb("resize", pruning[0], narrow, "--data", pairs_file, "--head-size", 6, "--value-size", 4)
    verb("trim", narrow, trimmed, "--data", pairs_file, "--characters", "scripts")
    printed = verb("prune", trimmed, last, "--data", tmp_path / "sources.txt", "--fraction", 0.2)

    checkpoint = read_checkpoint(last)
    geometry = checkpoint.geometry
    assert (geometry.attention_head_size, geometry.value_size, checkpoint.prefix) == (6, 4, "The ")
    assert geometry.vocab_size < read_checkpoint(narrow).geometry.vocab_size
    assert geometry.heads_at("decoder", 1) == [1]
    assert printed.split("\n")[1].split() == ["heads", "13", "10", "-23.1%"]
    assert "own outputs" in printed
    assert len(verb("generate", last, tmp_path / "sources.txt", "--max-steps", 4).split("\n")) == 7


@pytest.mark.parametrize(
    "command, message",
    [
        ("prune {model} {new} --data {data} --heads cross:0:7", "no head cross:0:7"),
        ("prune {model} {new} --data {data} --heads cross:0", "is not SITE:LAYER:HEAD"),
        ("prune {model} {new} --data {data} --fraction 0.9", "would empty an attention"),
        ("resize {model} {new} --data {data} --head-size 4 --max-pairs 2", "Too little data"),
        ("resize {model} {new} --data {data} --head-size 4 --reader [1]", "not a JSON object"),
        ('rank {model} {data} --reader {{"field":"a"}}', "field"),
        ("resize {model} {data} --data {data} --head-size 4 --force", "is an input"),
        ("resize {model} {model} --data {data} --head-size 4 --force", "is an input"),
        ("rank {model} {data} --plot {new}", "must end in"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(
    command, message, pruning, pairs_file, tmp_path
):
    paths = {"model": pruning[0], "data": pairs_file, "new": tmp_path / "new.tar.gz"}
    result = run_allennlp("t5heads", *(word.format(**paths) for word in command.split()))
    assert result.returncode != 0 and message in result.stderr
    assert not list(tmp_path.iterdir())
