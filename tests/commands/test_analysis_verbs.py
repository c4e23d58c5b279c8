import json
from dataclasses import asdict

import pytest
import torch
from matplotlib import image

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.analysis.attention_page import attention_page
from allennlp_t5heads.analysis.diversity import head_diversity
from allennlp_t5heads.analysis.exposure import exposure_bias
from allennlp_t5heads.checkpoints import write_archive
from support.analysed_models import attentive_reference, pretrained, reference_weights
from support.checkpoint_edits import random_checkpoint
from support.texts import PAIRS

SOURCE, TARGET = PAIRS[1]


@pytest.fixture
def verb(run_allennlp):
    return lambda *args: run_allennlp("t5heads", *args)


def test_the_predictor_gives_transformers_weights_with_its_prefix(tiny_checkpoint):
    predictor = T5HeadsPredictor.load(str(tiny_checkpoint), prefix="Say: ")
    ids = predictor.model.tokenizer.encode([f"Say: {SOURCE}", TARGET])
    expected = reference_weights(attentive_reference(tiny_checkpoint), *ids)
    for name, site in predictor.attention(SOURCE, TARGET).sites.items():
        torch.testing.assert_close(site.weights, expected[name], atol=1e-5, rtol=1e-4)


def test_attention_writes_a_page_for_the_generated_target(verb, tiny_archive, tmp_path):
    page = tmp_path / "page.html"
    result = verb("attention", tiny_archive, "--source", SOURCE, "--output", page, "--layers", 0)
    predictor = T5HeadsPredictor.load(str(tiny_archive), keep_sentinels=True)
    maps = predictor.attention(SOURCE)
    assert maps.target == predictor.generate([SOURCE])[0]
    assert maps.target in result.stdout
    assert page.read_text("utf-8") == attention_page(maps, layers=[0], model_name="model.tar.gz")


def test_attention_replaces_a_picture_only_when_forced(verb, tiny_checkpoint, tmp_path):
    picture = tmp_path / "picture.PNG"
    picture.write_text("earlier work")
    args = "attention", tiny_checkpoint, "--source", SOURCE, "--target", TARGET, "--output", picture
    assert "--force" in verb(*args).stderr
    assert picture.read_text() == "earlier work"
    assert verb(*args, "--force").returncode == 0
    assert image.imread(picture).std() > 0.1


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--output", "maps.jpg"], "must end in .html or .png"),
        (["--target", "caf\udce9"], "not valid UTF-8"),
        (["--source", " "], "--source is empty"),
        (["--source", "dog " * 300], "source is longer than the 256 tokens"),
        (["--target", "Hund " * 600], "target is longer than the 256 tokens"),
        (["--target", TARGET, "--layers", 2], "no layer 2"),
    ],
)
def test_attention_mistakes_leave_nothing(verb, tiny_checkpoint, tmp_path, flags, message):
    output = tmp_path / "page.html"
    result = verb("attention", tiny_checkpoint, "--source", SOURCE, "--output", output, *flags)
    assert result.returncode == 1 and message in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name, measure", [("heads", head_diversity), ("exposure", exposure_bias)])
def test_json_and_plot(verb, tiny_checkpoint, pairs_file, tmp_path, name, measure):
    plot = tmp_path / "plot.png"
    result = verb(name, tiny_checkpoint, pairs_file, "--max-pairs", 6, "--json", "--plot", plot)
    assert json.loads(result.stdout) == asdict(measure(*pretrained(tiny_checkpoint, pairs=6)))
    assert image.imread(plot).shape[:2] == (340, 1000)


@pytest.mark.parametrize("name", ["heads", "exposure"])
def test_the_table_of_an_archive_shows_the_json_figures(verb, tiny_archive, pairs_file, name):
    overall = json.loads(verb(name, tiny_archive, pairs_file, "--json").stdout)["overall"]
    lines = verb(name, tiny_archive, pairs_file).stdout.splitlines()
    (row,) = (line.split() for line in lines if line.lstrip().startswith("all"))
    assert row[-3:] == [f"{value:.3f}" for value in list(overall.values())[-3:]]


def archive_with(folder, path, **changes):
    """An archive like the checkpoint in `folder`, with another geometry and random weights."""
    write_archive(random_checkpoint(folder, **changes), path)
    return path


def test_a_pruned_model_shows_its_original_numbers(verb, tiny_checkpoint, pairs_file, tmp_path):
    kept = {"cross": [[0, 2], [1, 2]]}
    archive = archive_with(tiny_checkpoint, tmp_path / "pruned.tar.gz", kept_heads=kept)
    table = verb("heads", archive, pairs_file).stdout
    rows = [row for row in map(str.split, table.splitlines()) if row[1:2] in (["0"], ["1"])]
    assert [row[-1] for row in rows] == ["0-2"] * 4 + ["0,2", "1-2"]
    assert "compare only layers with equally many" in table
    args = "attention", archive, "--source", SOURCE, "--output", tmp_path / "page.html", "--heads"
    assert "no head 0. Choose from 1, 2." in verb(*args, 0).stderr
    assert verb(*args, 2).returncode == 0


def test_heads_shows_a_dash_where_there_is_no_softmax(verb, tiny_checkpoint, pairs_file, tmp_path):
    archive = archive_with(tiny_checkpoint, tmp_path / "fnet.tar.gz", encoder_attention="fnet")
    rows = map(str.split, verb("heads", archive, pairs_file).stdout.splitlines())
    has_score = {row[0]: row[3] != "-" for row in rows if row[1:2] == ["all"]}
    assert has_score == {"encoder": False, "decoder": True, "cross": True, "all": False}


def test_rows_without_a_target_are_left_out(verb, tiny_checkpoint, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text('{"source": "A dog.", "target": ""}\n')
    result = verb("heads", tiny_checkpoint, data)
    assert result.returncode == 1 and "data.jsonl" in result.stderr
    data.write_text(data.read_text() + '{"source": "A cat.", "target": "Eine Katze."}\n')
    assert json.loads(verb("heads", tiny_checkpoint, data, "--json").stdout)["pairs"] == 1


def test_an_unknown_plot_format_is_refused_before_the_model_loads(verb, tmp_path):
    result = verb("exposure", tmp_path / "absent", "data.tsv", "--plot", tmp_path / "plot.txt")
    assert "must end in one of .png, .svg, .pdf" in result.stderr
