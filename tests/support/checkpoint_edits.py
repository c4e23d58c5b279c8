"""Copies of a checkpoint in other file forms, or with something wrong, and how to compare them."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.checkpoints import read_checkpoint

DELETE = object()


def random_checkpoint(base, **module):
    """A `Checkpoint` of random weights, with the tokenizer and other sizes of `base`."""
    return read_checkpoint(base).with_module(assemble(base, module, load_weights=False)[0])


def stored_tensors(folder):
    """Copies of the tensors in a checkpoint that transformers saved, without embedding aliases."""
    if (folder / "model.safetensors").exists():
        tensors = load_file(str(folder / "model.safetensors"))
    else:
        tensors = torch.load(folder / "pytorch_model.bin")
    if torch.equal(tensors.get("lm_head.weight", torch.empty(0)), tensors["shared.weight"]):
        del tensors["lm_head.weight"]
    return {name: tensor.clone() for name, tensor in tensors.items() if "embed_tok" not in name}


def copy_checkpoint(folder, target, tensors=None, form="safetensors", shards=1, **config_changes):
    """A copy with these tensors, stored in this form, and with config.json keys set or deleted."""
    weights = shutil.ignore_patterns("*.safetensors", "*.bin", "*.index.json")
    shutil.copytree(folder, target, ignore=weights)
    config = {**json.loads((folder / "config.json").read_text()), **config_changes}
    config = {key: value for key, value in config.items() if value is not DELETE}
    (target / "config.json").write_text(json.dumps(config))

    tensors = stored_tensors(folder) if tensors is None else tensors
    stem = "model" if form == "safetensors" else "pytorch_model"
    weight_map = {}
    for shard in range(shards):
        name = f"{stem}.{form}" if shards == 1 else f"{stem}-{shard + 1}-of-{shards}.{form}"
        part = dict(list(tensors.items())[shard::shards])
        if form == "safetensors":
            save_file(part, str(target / name), metadata={"format": "pt"})
        else:
            torch.save(part, target / name)
        weight_map.update(dict.fromkeys(part, name))
    if shards > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        (target / f"{stem}.{form}.index.json").write_text(json.dumps(index))
    return target


def padded_batch(geometry, source_lengths=(150, 7, 40), target_lengths=(3, 140, 20)):
    """Random ids and masks. By default some rows exceed T5's 128 relative positions."""
    generator = torch.Generator().manual_seed(0)

    def side(lengths):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        ids = torch.randint(3, min(geometry.vocab_size, 30000), mask.shape, generator=generator)
        return ids.masked_fill(~mask, geometry.pad_token_id), mask

    return (*side(source_lengths), *side(target_lengths))


def our_logits(module, batch):
    """[real target tokens, vocabulary], without dropout."""
    source, source_mask, labels, label_mask = batch
    with torch.no_grad():
        encoded = module.eval().encode(source, source_mask)
        return module.logits(module.decode(module.shift_right(labels), label_mask, encoded).hidden)


def reference_output(reference, batch):
    source, source_mask, labels, label_mask = batch
    return reference(
        input_ids=source,
        attention_mask=source_mask.long(),
        labels=labels.masked_fill(~label_mask, -100),
    )


def relative_error(ours, theirs):
    return float((ours.detach() - theirs.detach()).abs().max() / theirs.detach().abs().max())


def assert_same_logits(module, reference):
    batch = padded_batch(module.geometry)
    with torch.no_grad():
        expected = reference_output(reference, batch).logits[batch[3]]
    assert relative_error(our_logits(module, batch), expected) < 1e-4
