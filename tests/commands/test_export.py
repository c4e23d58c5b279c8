import json

import pytest
import torch
import transformers

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.checkpoints import read_checkpoint, write_folder
from allennlp_t5heads.errors import InputError
from support.checkpoint_edits import assert_same_logits, copy_checkpoint, random_checkpoint
from support.checkpoints import FAMILIES
from support.texts import SENTENCES


def assert_loads_as(module, folder, **options):
    reference, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        str(folder), output_loading_info=True, **options
    )
    assert not any(report.values()), report
    assert_same_logits(module, reference.eval())


@pytest.mark.classic
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_returns_to_transformers(make_checkpoint, tmp_path, family):
    checkpoint = read_checkpoint(make_checkpoint(family))
    module = checkpoint.build()
    write_folder(checkpoint, tmp_path / "export")
    assert_loads_as(module, tmp_path / "export")
    assert assemble(tmp_path / "export")[0].geometry == module.geometry


@pytest.mark.classic
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("scaled", [True, False])
def test_any_tying_and_scaling_in_both_files(tiny_checkpoint, tmp_path, tied, scaled):
    keys = {"tie_word_embeddings": tied, "scale_output": scaled, "activation": "gelu"}
    checkpoint = random_checkpoint(tiny_checkpoint, **keys)
    module = checkpoint.build()
    write_folder(checkpoint, tmp_path / "export")
    assert_loads_as(module, tmp_path / "export")
    (tmp_path / "export" / "model.safetensors").unlink()
    assert_loads_as(module, tmp_path / "export")
    # transformers 4 ties and scales by this one key, whatever the tensors say.
    config = json.loads((tmp_path / "export" / "config.json").read_text())
    has_output_matrix = "lm_head.weight" in torch.load(tmp_path / "export" / "pytorch_model.bin")
    assert config["tie_word_embeddings"] == (tied and scaled) == (not has_output_matrix)


@pytest.mark.parametrize(
    "keys, reason",
    [
        ({"value_head_size": 5}, r"value_head_size \(5\) differs"),
        ({"decoder_attention": {"type": "shaw"}}, "decoder_attention is shaw"),
        ({"positions": "sinusoidal"}, "positions are sinusoidal"),
        ({"norm": "layer"}, "norm is 'layer'"),
        ({"norm_position": "post"}, "norm_position is 'post'"),
        ({"bias": True}, "bias is True"),
        ({"encoder_attention": {"relative_attention_max_distance": 20}}, "has its own relative"),
        ({"scale_embeddings": True}, "scale_embeddings is True"),
    ],
)
def test_what_transformers_cannot_express_is_refused(tiny_checkpoint, tmp_path, keys, reason):
    with pytest.raises(InputError, match=f"cannot express.*{reason}"):
        write_folder(random_checkpoint(tiny_checkpoint, **keys), tmp_path / "export")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.classic
def test_the_command_exports_model_and_tokenizer(tiny_archive, run_allennlp, tmp_path):
    command = ("t5heads", "export", tiny_archive, tmp_path / "export")
    assert "model.safetensors" in json.loads(run_allennlp(*command, "--json").stdout)["files"]
    module, tokenizer = assemble(tiny_archive)
    assert_loads_as(module, tmp_path / "export")
    theirs = transformers.AutoTokenizer.from_pretrained(str(tmp_path / "export"))
    assert theirs(list(SENTENCES))["input_ids"] == tokenizer.encode(SENTENCES)
    assert "already exists" in run_allennlp(*command).stderr
    assert run_allennlp(*command, "--force").returncode == 0


def test_force_never_replaces_the_model_itself(tiny_checkpoint, run_allennlp, tmp_path):
    model = copy_checkpoint(tiny_checkpoint, tmp_path / "run" / "model")
    result = run_allennlp("t5heads", "export", model, tmp_path / "run", "--force")
    assert "holds the model itself" in result.stderr
    assert (model / "model.safetensors").exists()
