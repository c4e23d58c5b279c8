"""What a published checkpoint is taken to be, and what is said when it is broken."""

import json
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.checkpoints import read_checkpoint, write_archive, write_folder
from allennlp_t5heads.errors import InputError
from support.checkpoint_edits import DELETE, assert_same_logits, copy_checkpoint, stored_tensors
from support.checkpoints import reference_model
from support.commands import run_python

OLD_UNTIED = {"tie_word_embeddings": False, "scale_decoder_outputs": DELETE}
OLD_TIED = {"tie_word_embeddings": DELETE, "scale_decoder_outputs": DELETE}
NEW_UNSCALED = {"tie_word_embeddings": True, "scale_decoder_outputs": False}
NEW_SCALED = {"tie_word_embeddings": True, "scale_decoder_outputs": True}
QUERY = "decoder.block.1.layer.1.EncDecAttention.q.weight"


@pytest.mark.parametrize(
    "config, output_matrix, tied, scaled",
    [
        (OLD_UNTIED, "own", False, False),
        (OLD_UNTIED, "alias", False, False),
        (OLD_TIED, "absent", True, True),
        (OLD_TIED, "alias", True, True),
        (OLD_TIED, "copy", True, True),
        (OLD_TIED, "alone", True, True),
        (NEW_UNSCALED, "own", False, False),
        (NEW_UNSCALED, "absent", True, False),
        (NEW_SCALED, "own", False, True),
        ({**NEW_SCALED, "model_type": "mt5"}, "own", False, False),
        ({**NEW_SCALED, "model_type": "mt5"}, "absent", True, False),
    ],
)
def test_tying_and_scaling_are_two_facts(
    tiny_checkpoint, tmp_path, config, output_matrix, tied, scaled
):
    tensors = stored_tensors(tiny_checkpoint)
    shared = tensors["shared.weight"]
    if output_matrix == "absent":
        del tensors["lm_head.weight"]
    elif output_matrix != "own":
        tensors["lm_head.weight"] = shared.clone() if output_matrix == "copy" else shared
    if output_matrix == "alone":
        del tensors["shared.weight"]
    folder = copy_checkpoint(tiny_checkpoint, tmp_path / "copy", tensors, "bin", **config)
    module, _ = assemble(folder)
    assert (module.geometry.tie_word_embeddings, module.geometry.scale_output) == (tied, scaled)
    assert (module.lm_head.weight.data_ptr() == module.token_embeddings.weight.data_ptr()) == tied
    assert torch.equal(module.lm_head.weight, tensors.get("lm_head.weight", shared))


def test_an_original_t5_with_its_short_config_and_unused_table(make_checkpoint, tmp_path):
    original = make_checkpoint("t5")
    tensors = stored_tensors(original)
    unused = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    tensors[unused] = torch.randn(32, 4)
    tensors["encoder.embed_tokens.weight"] = tensors["shared.weight"].clone()
    newer = """num_decoder_layers feed_forward_proj dense_act_fn is_gated_act model_type
        relative_attention_max_distance decoder_start_token_id""".split()
    changes = {**OLD_TIED, **dict.fromkeys(newer, DELETE)}
    folder = copy_checkpoint(original, tmp_path / "old", tensors, **changes)
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (folder / "model.safetensors").unlink()
    assert_same_logits(assemble(folder)[0], reference_model(original))


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


WRAPPERS = {
    "DataParallel": lambda t: prefixed("module.", t),
    "compiled and distributed": lambda t: prefixed("module._orig_mod.", t),
    "compiled by block": lambda t: {n.replace(".layer.", "._orig_mod.layer."): t[n] for n in t},
    "Lightning": lambda t: {"epoch": 3, "state_dict": prefixed("model.", t), "loops": {"a": [1]}},
    "by hand": lambda t: {"model": t, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_weights_from_inside_a_wrapper(tiny_checkpoint, tmp_path, caplog, wrapper):
    folder = copy_checkpoint(tiny_checkpoint, tmp_path / "copy", form="bin")
    torch.save(WRAPPERS[wrapper](stored_tensors(tiny_checkpoint)), folder / "pytorch_model.bin")
    torch.testing.assert_close(
        read_checkpoint(folder).weights, read_checkpoint(tiny_checkpoint).weights, rtol=0, atol=0
    )
    assert ("no part of the T5: optimizer.state" in caplog.text) == (wrapper == "by hand")


@pytest.mark.parametrize(
    "state, message",
    [
        (lambda t: {"model": t, "ema": t}, "holds 2 models, under 'model.' and 'ema.'"),
        (lambda t: {"model": t, "args": Namespace()}, "other than tensors.*save only the"),
        (lambda t: list(t.values()), "not a state dict"),
    ],
)
def test_a_file_without_one_plain_state_dict(tiny_checkpoint, tmp_path, state, message):
    torch.save(state(stored_tensors(tiny_checkpoint)), tmp_path / "last.ckpt")
    with pytest.raises(InputError, match=message):
        assemble(tiny_checkpoint, weights_path=tmp_path / "last.ckpt")


@pytest.mark.parametrize("family", ["t5", "t5_v1_1"])
@pytest.mark.parametrize("stacks", [["encoder"], ["decoder"], ["encoder", "decoder"]], ids=str)
def test_stacks_with_their_own_embeddings(make_checkpoint, tmp_path, family, stacks):
    tensors = stored_tensors(make_checkpoint(family))
    for shift, stack in enumerate(stacks, 1):
        tensors[f"{stack}.embed_tokens.weight"] = tensors["shared.weight"].roll(shift, 0)
    folder = copy_checkpoint(make_checkpoint(family), tmp_path / "copy", tensors)
    checkpoint, reference = read_checkpoint(folder), reference_model(folder)
    assert not checkpoint.geometry.share_embeddings
    write_archive(checkpoint, tmp_path / "model.tar.gz")
    assert_same_logits(assemble(tmp_path / "model.tar.gz")[0], reference)
    write_folder(checkpoint, tmp_path / "export")
    assert_same_logits(checkpoint.build(), reference_model(tmp_path / "export"))


@pytest.mark.parametrize("architectures", [DELETE, ["UMT5ForConditionalGeneration"]])
@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_umt5_is_known_by_its_tables(make_checkpoint, tmp_path, form, architectures):
    umt5 = make_checkpoint("umt5")
    anonymous = {"model_type": DELETE, "architectures": architectures}
    folder = copy_checkpoint(umt5, tmp_path / "anonymous", form=form, **anonymous)
    assert_same_logits(assemble(folder)[0], reference_model(umt5))
    ids = [read_checkpoint(each).tokenizer.encode(["a  b\n🦙"]) for each in (folder, umt5)]
    assert ids[0] == ids[1]
    with pytest.raises(InputError, match="table in every layer.*model_type"):
        assemble(copy_checkpoint(umt5, tmp_path / "mislabelled", form=form, model_type="mt5"))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"d_kv": 16}, "d_kv is 16 in config.json, but 8 in the weights"),
        ({"num_heads": 4, "d_kv": 6}, "num_heads is 4 in config.json, but 3 in the weights"),
        ({"num_layers": 1}, "num_layers is 1 in config.json, but 2"),
        ({"num_decoder_layers": 5}, "num_decoder_layers is 5 in config.json, but 2"),
        ({"feed_forward_proj": "relu", "is_gated_act": DELETE}, "not gated, but the weights are"),
        ({"d_kv": DELETE}, "config.json lacks d_kv"),
        ({"d_model": "wide"}, "in config.json, d_model is 'wide'"),
        ({"dense_act_fn": "mish"}, "activation 'mish'"),
        ({"model_type": "bart"}, "'bart' model, not one of the T5 family"),
        ({"model_type": "longt5"}, "'longt5' model"),
        ({"model_type": DELETE, "architectures": ["BertModel"]}, "'BertModel' model"),
        ({"model_type": "umt5"}, r"blocks\.1.*relative_attention_bias"),
        ({"eos_token_id": 7}, "ends a text with id 1, but the model's eos_token_id is 7"),
    ],
)
def test_a_wrong_config_is_named(tiny_checkpoint, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        assemble(copy_checkpoint(tiny_checkpoint, tmp_path / "copy", **changes))


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda t: t.pop(QUERY), r"decoder\.blocks\.1.*query"),
        (lambda t: t.update({QUERY: t[QUERY][:5]}), r"decoder\.blocks\.1.*query"),
        (lambda t: t.update({"adapter.weight": torch.ones(2)}), "adapter.weight"),
        (lambda t: t.pop("lm_head.weight"), "not tied.*lm_head.weight is missing"),
        (lambda t: t.pop("shared.weight"), "token_embeddings.weight"),
        (lambda t: t.update({QUERY: t[QUERY].to(torch.int8)}), "int8. Quantized"),
        (lambda t: t[QUERY][0].fill_(float("nan")), r"blocks\.1.*query.weight holds NaN or inf"),
        (lambda t: t["shared.weight"][9].fill_(float("-inf")), "embeddings.weight holds NaN"),
        (lambda t: [t.pop(name) for name in list(t) if "decoder" in name], "no T5 decoder"),
    ],
)
def test_a_wrong_tensor_is_named(tiny_checkpoint, tmp_path, edit, message):
    tensors = stored_tensors(tiny_checkpoint)
    edit(tensors)
    with pytest.raises(InputError, match=message):
        assemble(copy_checkpoint(tiny_checkpoint, tmp_path / "copy", tensors, **OLD_UNTIED))


@pytest.mark.parametrize("filename", ["model.safetensors", "pytorch_model.bin", "config.json"])
@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda content: content[: len(content) // 2], "cut short|JSON"),
        (lambda content: b"", "cut short|JSON"),
        (lambda content: b"<html>Sign in</html>", "damaged|JSON"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    ],
    ids=["half", "empty", "web page", "pointer"],
)
def test_a_damaged_file_is_named(tiny_checkpoint, tmp_path, filename, damage, message):
    form = "bin" if filename.endswith("bin") else "safetensors"
    file = copy_checkpoint(tiny_checkpoint, tmp_path / "copy", form=form) / filename
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=f"{filename}.*({message})"):
        assemble(file.parent)


@pytest.mark.parametrize(
    "filename, message",
    [
        ("model-2-of-2.safetensors", "incomplete: model-2-of-2.safetensors is missing"),
        ("model.safetensors.index.json", "no PyTorch weights"),
        ("config.json", "incomplete: config.json is missing"),
    ],
)
def test_a_missing_file_is_named(tiny_checkpoint, tmp_path, filename, message):
    folder = copy_checkpoint(tiny_checkpoint, tmp_path / "copy", shards=2)
    (folder / filename).unlink()
    with pytest.raises(InputError, match=message):
        assemble(folder)


def test_an_index_cannot_point_outside_its_folder(tiny_checkpoint, tmp_path):
    folder = copy_checkpoint(tiny_checkpoint, tmp_path / "copy", shards=2)
    index = {"weight_map": {"shared.weight": "../other.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="files in its folder"):
        assemble(folder)


@pytest.mark.parametrize("name", ["run/model.tar.gz", "./nowhere", "runs/a/b", ""])
def test_a_mistyped_path_is_not_sought_on_the_hub(name):
    with pytest.raises(InputError, match="does not exist"):
        read_checkpoint(name)


@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_a_live_model_is_free_of_its_file(tiny_checkpoint, tmp_path, form):
    folder = copy_checkpoint(tiny_checkpoint, tmp_path / "copy", form=form)
    module, _ = assemble(folder)
    (file,) = folder.glob(f"*.{form}")
    with open(file, "r+b") as in_place:
        in_place.write(bytes(file.stat().st_size))
    assert_same_logits(module, reference_model(tiny_checkpoint))
    assert {weight.data_ptr() % 64 for weight in module.parameters()} == {0}


PEAK_OF_LOADING = """
import gc, re, sys
from pathlib import Path
from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.compat import release_freed_memory

def resident(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

T5HeadsPredictor.load(sys.argv[1])  # so that the libraries' own pages are counted before
for model, precision in zip(sys.argv[2::2], sys.argv[3::2]):
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    T5HeadsPredictor.load(model, precision)
    print(resident("VmHWM") - before)
    gc.collect()
"""


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak")
@pytest.mark.parametrize("form", ["safetensors", "bfloat16", "bin", "archive"])
def test_loading_holds_the_weights_once(tiny_checkpoint, tmp_path, form):
    tensors, rows = stored_tensors(tiny_checkpoint), 2_000_000  # far more than 25 MB of buffers
    for name in ("shared.weight", "lm_head.weight"):
        tensors[name] = torch.rand(rows, 32).to(torch.bfloat16 if form == "bfloat16" else None)
    if form == "safetensors":  # Some files repeat the table for each stack.
        tensors["encoder.embed_tokens.weight"] = tensors["shared.weight"].clone()
    kind = "bin" if form == "bin" else "safetensors"
    model = copy_checkpoint(tiny_checkpoint, tmp_path / "large", tensors, kind, vocab_size=rows)
    if form == "archive":
        write_archive(read_checkpoint(model), model := tmp_path / "model.tar.gz")
    result = run_python("-c", PEAK_OF_LOADING, tiny_checkpoint, model, "float32", model, "bfloat16")
    sizes = [int(peak) / (2 * rows * 32) for peak in result.stdout.split()]
    assert sizes == pytest.approx([4, 2], rel=0.15), result.stderr


@pytest.mark.parametrize(
    "variant, usual",
    [
        ("model.fp16.safetensors", "model.safetensors"),
        ("pytorch_model.fp16.bin", "pytorch_model.bin"),
        ("model.safetensors.index.fp16.json", "model.safetensors.index.json"),
    ],
)
def test_a_variant_of_the_weights_is_named(tiny_checkpoint, run_allennlp, tmp_path, variant, usual):
    folder = copy_checkpoint(tiny_checkpoint, tmp_path / "copy")
    (folder / "model.safetensors").rename(folder / variant)
    message = run_allennlp("t5heads", "import", folder, tmp_path / "new.tar.gz").stderr
    assert f"only as the variant {variant}" in message and f"rename that to {usual}." in message


def test_a_subfolder_on_the_hub_is_named(run_allennlp):
    message = run_allennlp("t5heads", "inspect", "owner/model/checkpoint-5").stderr
    assert "hf download owner/model --include 'checkpoint-5/*'" in message
