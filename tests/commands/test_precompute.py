import json

import pytest
import torch
from allennlp.models import load_archive

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.checkpoints import write_archive
from allennlp_t5heads.errors import InputError
from support.checkpoint_edits import our_logits, padded_batch, random_checkpoint

LAYERS, WIDTH, HEADS, INNER = 4, 32, 3, 24


def archive_with(variant, positions, checkpoint, path):
    block = {"type": variant}
    keys = {"encoder_attention": block, "decoder_attention": block, "max_positions": positions}
    checkpoint = random_checkpoint(checkpoint, **keys)
    checkpoint.config["model"].update(module=keys, load_weights=False)
    write_archive(checkpoint, path)
    return checkpoint.build()


@pytest.mark.parametrize("variant", ["aposnet", "rposnet"])
def test_the_same_logits_from_an_archive_that_reloads(
    tiny_checkpoint, run_allennlp, tmp_path, variant
):
    before, after = tmp_path / "before.tar.gz", tmp_path / "after.tar.gz"
    original = archive_with(variant, 6, tiny_checkpoint, before)
    report = json.loads(run_allennlp("t5heads", "precompute", before, after, "--json").stdout)
    reloaded = load_archive(after).model.t5
    batch = padded_batch(original.geometry, (6, 2), (3, 6))
    assert torch.allclose(our_logits(reloaded, batch), our_logits(original, batch), atol=1e-4)
    assert report["parameters_saved"] > 0
    if variant == "aposnet":
        assert report["parameters_saved"] == LAYERS * (2 * WIDTH * INNER - HEADS * 6**2)

    again = run_allennlp("t5heads", "precompute", after, tmp_path / "again.tar.gz", "--json")
    assert json.loads(again.stdout)["parameters_saved"] == 0
    with pytest.raises(InputError, match="precomputed model.*Train the archive"):
        assemble(after, serialization_dir=tmp_path / "run")
    assert not assemble(after, load_weights=False)[0].is_precomputed


def test_growth_is_reported_as_growth(tiny_checkpoint, run_allennlp, tmp_path):
    archive_with("aposnet", 40, tiny_checkpoint, tmp_path / "a.tar.gz")
    result = run_allennlp("t5heads", "precompute", tmp_path / "a.tar.gz", tmp_path / "b.tar.gz")
    assert f"a growth of {LAYERS * (HEADS * 40**2 - 2 * WIDTH * INNER):,}" in result.stdout


def test_dot_product_attention_has_nothing_to_precompute(tiny_checkpoint, run_allennlp, tmp_path):
    result = run_allennlp("t5heads", "precompute", tiny_checkpoint, tmp_path / "b.tar.gz")
    assert result.returncode == 1 and "aposnet" in result.stderr.lower()
    assert list(tmp_path.iterdir()) == []
