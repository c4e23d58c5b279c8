"""A folder that peft wrote is a model, with peft's logits."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.checkpoints import read_checkpoint
from allennlp_t5heads.checkpoints.adapter import BASE_KEY
from allennlp_t5heads.errors import InputError
from support.checkpoint_edits import assert_same_logits, copy_checkpoint
from support.checkpoints import reference_model

QUERY = "base_model.model.encoder.block.0.layer.0.SelfAttention.q"


def peft_folder(base, folder, grow=0, safe_serialization=True, **settings):
    """Saves a random adapter with peft, and returns the model that peft loads from the folder."""
    peft = pytest.importorskip("peft")

    def base_model():
        model = reference_model(base)
        if grow:
            model.resize_token_embeddings(model.config.vocab_size + grow, mean_resizing=False)
        return model

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"task_type": "SEQ_2_SEQ_LM", "r": 4, "lora_alpha": 10, **settings})
    model = peft.get_peft_model(base_model(), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data + 0.1 * torch.randn_like(weight)
    model.save_pretrained(str(folder), safe_serialization=safe_serialization)
    if {"ensure_weight_tying", "target_modules"} <= settings.keys():
        # On loading, peft leaves out the adapters that it tied while it trained.
        return model.eval()
    return peft.PeftModel.from_pretrained(base_model(), str(folder)).eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "family, settings",
    [
        ("t5_v1_1", {}),
        ("t5_v1_1", {"safe_serialization": False, "target_modules": "all-linear"}),
        ("t5_v1_1", {"use_rslora": True, "fan_in_fan_out": True}),
        ("t5_v1_1", {"use_dora": True, "target_modules": ["q", "wo", "embed_tokens"]}),
        ("t5_v1_1", {"rank_pattern": {"EncDecAttention.v": 2}, "alpha_pattern": {"^enc.*q": 3}}),
        ("t5_v1_1", {"target_modules": r"decoder.*\.(k|wi_1)", "bias": "all"}),
        (
            "t5_v1_1",
            {"layers_to_transform": [1], "layers_pattern": "block", "target_modules": ["o"]},
        ),
        ("t5_v1_1", {"modules_to_save": ["lm_head", "final_layer_norm"]}),
        ("t5_v1_1", {"modules_to_save": ["embed_tokens"]}),
        ("t5", {"modules_to_save": ["lm_head"]}),
        ("t5", {"modules_to_save": ["shared"]}),
        ("t5", {"target_modules": ["q", "lm_head"]}),
        ("t5", {"target_modules": ["q", "shared", "relative_attention_bias"]}),
        ("t5", {"grow": 8}),
        ("t5", {"trainable_token_indices": [5, 209], "grow": 8}),
        ("t5", {"trainable_token_indices": {"embed_tokens": [0, 7], "lm_head": [5, 9]}}),
        ("t5_v1_1", {"trainable_token_indices": [0, *range(20, 90)]}),
        ("t5_v1_1", {"trainable_token_indices": {"shared": [0, 7]}, "ensure_weight_tying": True}),
        ("t5", {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("t5", {"target_modules": ["q", "embed_tokens"], "ensure_weight_tying": True}),
        ("t5_v1_1", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("t5_v1_1", {"target_modules": ["q", "lm_head"], "ensure_weight_tying": True}),
        ("umt5", {"target_modules": ["q", "v"]}),
    ],
    ids=str,
)
def test_logits_are_those_of_peft(make_checkpoint, tmp_path, family, settings):
    reference = peft_folder(make_checkpoint(family), tmp_path, **settings)
    assert_same_logits(T5HeadsPredictor.load(tmp_path).model.t5, reference)


def test_weights_beside_an_adapter_are_its_base_only_if_it_says_so(
    tiny_checkpoint, run_allennlp, tmp_path
):
    base, both = copy_checkpoint(tiny_checkpoint, tmp_path / "base"), tmp_path / "both"
    reference = peft_folder(base, tmp_path / "adapter")
    run_allennlp("t5heads", "export", tmp_path / "adapter", both)
    shutil.copytree(tmp_path / "adapter", both, dirs_exist_ok=True)
    run_allennlp("t5heads", "export", both, tmp_path / "once")
    assert_same_logits(read_checkpoint(tmp_path / "once").build(), reference)
    theirs = pytest.importorskip("peft").AutoPeftModelForSeq2SeqLM.from_pretrained(str(both))
    assert_same_logits(read_checkpoint(both).build(), theirs.eval())

    shutil.copytree(base, both, dirs_exist_ok=True)
    shutil.rmtree(base)
    message = run_allennlp("t5heads", "inspect", both).stderr
    assert 'make that "." if model.safetensors is the base' in message and "not exist" in message
    settings = json.loads((both / "adapter_config.json").read_text())
    (both / "adapter_config.json").write_text(json.dumps({**settings, BASE_KEY: "."}))
    assert_same_logits(read_checkpoint(both).build(), reference)


def written_by_hand(base, folder, inputs=32, **settings):
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps({**usual, **settings}))
    halves = {"A": torch.ones(2, inputs), "B": torch.ones(24, 2)}
    tensors = {f"{QUERY}.lora_{side}.weight": tensor for side, tensor in halves.items()}
    save_file(tensors, str(folder / "adapter_model.safetensors"))
    return folder


def test_merging_needs_no_peft(tiny_checkpoint, tmp_path):
    name = "encoder.blocks.0.layer.0.self_attention.query.weight"
    merged = read_checkpoint(written_by_hand(tiny_checkpoint, tmp_path)).weights[name]
    torch.testing.assert_close(merged, read_checkpoint(tiny_checkpoint).weights[name] + 3)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"peft_type": "IA3", "feedforward_modules": ["wo"]}, "peft_type to 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type to 'SEQ_CLS'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"not_invented_yet": 1}, "not_invented_yet"),
        ({"use_dora": True}, "lora_magnitude_vector is unused or missing"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices.*none is stored"),
        ({"r": 4}, "its rank is 2, not 4"),
        ({"inputs": 31}, r"SelfAttention\.q does not fit the base model"),
    ],
)
def test_what_cannot_be_honoured_is_named(tiny_checkpoint, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        read_checkpoint(written_by_hand(tiny_checkpoint, tmp_path, **settings))
