import json
import shutil

import torch

from allennlp_t5heads import T5HeadsPredictor, read_checkpoint
from support.checkpoint_edits import copy_checkpoint, stored_tensors
from support.texts import PAIRS


def test_an_imported_archive_serves_the_stock_commands(
    tiny_checkpoint, pairs_file, run_allennlp, tmp_path
):
    base, archive = copy_checkpoint(tiny_checkpoint, tmp_path / "base"), tmp_path / "model.tar.gz"
    result = run_allennlp("t5heads", "import", base, archive, "--prefix", "say: ", "--json")
    assert json.loads(result.stdout)["bytes"] == archive.stat().st_size
    shutil.rmtree(base)
    sources = [english for english, _ in PAIRS[:3]]
    inputs, outputs = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    inputs.write_text("".join(json.dumps({"source": source}) + "\n" for source in sources))
    short = ("-o", '{"model.beam_search.max_steps": 8}')

    run_allennlp("predict", archive, inputs, "--output-file", outputs, *short)
    lines = outputs.read_text(encoding="utf-8").splitlines()
    original = T5HeadsPredictor.load(str(tiny_checkpoint))
    expected = original.generate(["say: " + source for source in sources], max_steps=8)
    assert [json.loads(line)["predicted_text"] for line in lines] == expected

    run_allennlp("evaluate", archive, pairs_file, "--output-file", tmp_path / "scores.json", *short)
    assert {"loss", "perplexity", "chrf"} <= json.loads(
        (tmp_path / "scores.json").read_text()
    ).keys()


def test_weights_from_before_torch_zipped_them(tiny_checkpoint, run_allennlp, tmp_path):
    old, archive = copy_checkpoint(tiny_checkpoint, tmp_path / "old"), tmp_path / "model.tar.gz"
    (old / "model.safetensors").unlink()
    tensors = stored_tensors(tiny_checkpoint)
    torch.save(tensors, old / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert run_allennlp("t5heads", "import", old, archive).returncode == 0
    assert torch.equal(read_checkpoint(archive).build().lm_head.weight, tensors["lm_head.weight"])


def test_nothing_is_overwritten_unasked(tiny_checkpoint, run_allennlp, tmp_path):
    archive = tmp_path / "model.tar.gz"
    archive.write_text("earlier work")
    assert "--force" in run_allennlp("t5heads", "import", tiny_checkpoint, archive).stderr
    assert run_allennlp("t5heads", "import", "./nowhere", archive, "--force").returncode == 1
    assert archive.read_text() == "earlier work"
    assert run_allennlp("t5heads", "import", tiny_checkpoint, archive, "--force").returncode == 0
    assert list(tmp_path.iterdir()) == [archive]
