import json
import shutil

import pytest
import torch
import transformers

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.checkpoints import export, open_model, read_checkpoint, write_folder
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from support.checkpoint_edits import assert_same_logits, copy_checkpoint, random_checkpoint
from support.checkpoints import FAMILIES, reference_model
from support.texts import SENTENCES


def assert_loads_as(module, folder, **options):
    reference, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        str(folder), output_loading_info=True, **options
    )
    assert not any(report.values()), report
    assert_same_logits(module, reference.eval())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_returns_to_transformers(make_checkpoint, tmp_path, family):
    checkpoint = read_checkpoint(make_checkpoint(family))
    module = checkpoint.build()
    write_folder(checkpoint, tmp_path / "export")
    assert_loads_as(module, tmp_path / "export")
    assert assemble(tmp_path / "export")[0].geometry == module.geometry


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


def test_the_command_exports_model_and_tokenizer(tiny_archive, run_allennlp, tmp_path):
    command = ("t5heads", "export", tiny_archive, tmp_path / "export")
    assert "model.safetensors" in json.loads(run_allennlp(*command, "--json").stdout)["files"]
    module, tokenizer = assemble(tiny_archive)
    assert_loads_as(module, tmp_path / "export")
    theirs = transformers.AutoTokenizer.from_pretrained(str(tmp_path / "export"))
    assert theirs(list(SENTENCES))["input_ids"] == tokenizer.encode(SENTENCES)
    assert "already exists" in run_allennlp(*command).stderr
    assert run_allennlp(*command, "--force").returncode == 0


@pytest.mark.parametrize("family", ["t5", "t5_v1_1"])
def test_a_large_model_is_written_in_shards(make_checkpoint, tmp_path, monkeypatch, family):
    checkpoint, folder = read_checkpoint(make_checkpoint(family)), tmp_path / "export"
    monkeypatch.setattr(export, "_SHARD_BYTES", 3 * checkpoint.num_parameters)
    write_folder(checkpoint, folder)
    assert sorted(file.name for file in folder.glob("*model[-.]*")) == [
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
        "pytorch_model-00001-of-00002.bin",
        "pytorch_model-00002-of-00002.bin",
        "pytorch_model.bin.index.json",
    ]
    assert_loads_as(checkpoint.build(), folder)
    for file in folder.glob("model*"):
        file.unlink()
    assert_loads_as(checkpoint.build(), folder)
    monkeypatch.undo()
    write_folder(checkpoint, folder, force=True)
    assert not list(folder.glob("*-of-*"))


def test_force_never_replaces_the_model_itself(tiny_checkpoint, run_allennlp, tmp_path):
    model = copy_checkpoint(tiny_checkpoint, tmp_path / "run" / "model")
    result = run_allennlp("t5heads", "export", model, tmp_path / "run", "--force")
    assert "holds the model itself" in result.stderr
    assert (model / "model.safetensors").exists()


@pytest.mark.parametrize(
    "keys",
    [
        {"scale_energies": True},
        {"encoder_attention": {"scale_energies": True}},
        {"scale_energies": True, "decoder_attention": {"scale_energies": False}},
        {"kept_heads": {"encoder": [[2], [0, 1]], "decoder": [[1], [2]], "cross": [[0, 2], [1]]}},
        {"attention_head_size": 5},
    ],
    ids=str,
)
def test_what_other_weights_can_stand_in_for(tiny_checkpoint, tmp_path, caplog, keys):
    checkpoint = random_checkpoint(tiny_checkpoint, **keys)
    write_folder(checkpoint, tmp_path / "export")
    assert_loads_as(checkpoint.build(), tmp_path / "export")
    assert ("zeros for the pruned heads" in caplog.text) == ("kept_heads" in keys)


def test_an_export_with_other_logits_never_appears(tiny_checkpoint, tmp_path):
    class Sharpened(EncoderDecoder):
        def logits(self, hidden):
            return 1.01 * super().logits(hidden)

    with pytest.raises(InputError, match="would give other logits"):
        write_folder(read_checkpoint(tiny_checkpoint), tmp_path / "export", module_class=Sharpened)
    assert list(tmp_path.iterdir()) == []


def test_search_keys_that_an_export_lacks_are_named(tiny_checkpoint, tmp_path, caplog):
    config = {"model": {"beam_search": {"beam_size": 2, "banned": ["Haus"], "extra_steps": 5}}}
    write_folder(read_checkpoint(tiny_checkpoint).replace(config=config), tmp_path / "export")
    assert "searches without beam_search's banned, extra_steps." in caplog.text


def test_transformers_searches_as_the_archive_does(tiny_archive, tiny_checkpoint, tmp_path):
    write_folder(read_checkpoint(tiny_archive), tmp_path / "trained")
    theirs = reference_model(tmp_path / "trained").generation_config
    assert (theirs.num_beams, theirs.max_new_tokens, theirs.eos_token_id) == (2, 8, 1)

    base = copy_checkpoint(tiny_checkpoint, tmp_path / "base")
    (base / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    assert open_model(base).model.generation_config == {"repetition_penalty": 1.5}
    write_folder(read_checkpoint(base), tmp_path / "untrained")
    theirs = reference_model(tmp_path / "untrained").generation_config
    assert (theirs.repetition_penalty, theirs.max_new_tokens) == (1.5, 256)


def test_a_run_that_began_with_from_archive(tiny_archive, tiny_config, run_allennlp, tmp_path):
    earlier, run = shutil.copy(tiny_archive, tmp_path / "earlier.tar.gz"), tmp_path / "run"
    model = {"model": {"type": "from_archive", "archive_file": str(earlier)}}
    run_allennlp("train", tiny_config(tmp_path), "-s", run, "-o", json.dumps(model))
    module = open_model(run).model.t5
    assert not torch.equal(
        module.lm_head.weight, read_checkpoint(earlier).weights["lm_head.weight"]
    )
    run_allennlp("t5heads", "export", run, tmp_path / "of_run")
    earlier.unlink()
    run_allennlp("t5heads", "export", run / "model.tar.gz", tmp_path / "of_archive")
    assert_loads_as(module, tmp_path / "of_run")
    assert_loads_as(module, tmp_path / "of_archive")
    assert "began with from_archive" in run_allennlp("t5heads", "inspect", run).stderr
