"""Writing a folder that transformers 4 and 5 load with the same logits."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, Type

import torch
from torch import Tensor, nn

from allennlp_t5heads.checkpoints.adapter import ADAPTER_CONFIG, BASE_KEY
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.loading import ATTENTION_KEYS
from allennlp_t5heads.checkpoints.location import Location
from allennlp_t5heads.checkpoints.source import GENERATION_FILE, PublishedSource
from allennlp_t5heads.checkpoints.torch_files import write_torch_file
from allennlp_t5heads.checkpoints.transformers_format import CONFIG_KEYS
from allennlp_t5heads.checkpoints.usage import generation_config, write_usage
from allennlp_t5heads.checkpoints.weight_files import (
    PICKLE_FILE,
    SAFETENSORS_FILE,
    write_safetensors,
)
from allennlp_t5heads.checkpoints.weight_names import (
    DECODER_EMBEDDINGS,
    EMBEDDINGS,
    OUTPUT_MATRIX,
    their_name,
)
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, Reads, new_folder, user_path, write_json
from allennlp_t5heads.geometry import SITES, Geometry
from allennlp_t5heads.layers.lazy import Entries, LazyTensor, entries_of
from allennlp_t5heads.layers.precision import FLOAT32_BYTES
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

logger = logging.getLogger(__name__)

_FIXED_IN_T5 = {"bias": False, "norm": "rms", "norm_position": "pre", "scale_embeddings": False}
_ATTENTIONS = {
    "encoder": "encoder.blocks.{}.layer.0.self_attention.",
    "decoder": "decoder.blocks.{}.layer.0.self_attention.",
    "cross": "decoder.blocks.{}.layer.1.enc_dec_attention.",
}
_TOLERANCE = 1e-3  # of the largest logit
_SHARD_BYTES = 5e9  # transformers 4 holds a whole pickle beside the model that it loads


def write_folder(
    checkpoint: Checkpoint,
    path: PathLike,
    force: bool = False,
    reads: Reads = (),
    module_class: Type[EncoderDecoder] = EncoderDecoder,
) -> None:
    """The folder appears only if, read back, it gives the logits that `module_class` gives."""
    require_expressible(checkpoint.geometry)
    with new_folder(path, force, [*reads, *checkpoint.inputs]) as folder:
        expected = _probe_logits(checkpoint, module_class)
        write_json(folder / "config.json", _config(checkpoint.geometry))
        write_json(folder / GENERATION_FILE, generation_config(checkpoint))
        write_usage(checkpoint, folder, path)
        checkpoint.tokenizer.save(folder)
        tensors = {their_name(name): tensor for name, tensor in _t5_weights(checkpoint).items()}
        # transformers 4.20 reads only the pickle; later releases prefer safetensors.
        _write_shards(folder / PICKLE_FILE, tensors, write_torch_file)
        _write_shards(folder / SAFETENSORS_FILE, tensors, write_safetensors)
        written = PublishedSource(Location(str(path), folder)).read_weights()
        error = _probe_logits(checkpoint.replace(**written._asdict()), EncoderDecoder) - expected
        if not error.abs().max() <= _TOLERANCE * expected.abs().max():
            raise InputError(
                f"As a T5 of transformers, {checkpoint.name} would give other logits (by up to "
                f"{error.abs().max():.3g}), so nothing was written. Ship it as an archive instead."
            )
    _say_what_changed(checkpoint, path)


def write_adapter(
    checkpoint: Checkpoint, path: PathLike, force: bool = False, reads: Reads = ()
) -> None:
    """Write the folder that peft loads onto transformers' copy of the base model."""
    adapter, geometry = checkpoint.adapter, checkpoint.geometry
    if adapter is None:
        raise InputError(
            f"{checkpoint.name} has no adapter: it was not trained with model.lora, or its weights "
            "have been changed since, as by averaging. Export it without --adapter."
        )
    require_expressible(geometry)
    if geometry.kept_heads or any(_scales_energies(geometry, site) for site in SITES):
        raise InputError(
            f"{checkpoint.name} has pruned heads or scale_energies, so its adapter fits no model "
            "of transformers. Export it without --adapter."
        )
    with new_folder(path, force, [*reads, *checkpoint.inputs]) as folder:
        settings = adapter.settings_in(user_path(path))
        write_json(folder / ADAPTER_CONFIG, settings)
        write_usage(checkpoint, folder, path, adapter)
        adapter.save_tensors(folder)
        checkpoint.tokenizer.save(folder)
    base = settings[BASE_KEY]
    if base.startswith(".") and not (user_path(path) / base).exists():
        logger.warning(
            f"{path} names its base {base}, so that it tells none of your folders. Open it where "
            f"the base has that name, or set {BASE_KEY} in its {ADAPTER_CONFIG}."
        )


def require_expressible(geometry: Geometry) -> None:
    reasons = differences_from_t5(geometry)
    if geometry.attention_norm_epsilon not in (None, geometry.norm_epsilon):
        reasons.append(
            f"attention_norm_epsilon ({geometry.attention_norm_epsilon}) differs from "
            f"norm_epsilon ({geometry.norm_epsilon})"
        )
    if reasons:
        raise InputError(
            f"The T5 of transformers cannot express this model: {'; '.join(reasons)}. "
            "Ship it as an archive instead."
        )


def differences_from_t5(geometry: Geometry) -> List[str]:
    """The settings that no T5 has, and that no change of weights can stand in for."""
    reasons = [
        f"{key} is {getattr(geometry, key)!r}, not {value!r}"
        for key, value in _FIXED_IN_T5.items()
        if getattr(geometry, key) != value
    ]
    for key in ATTENTION_KEYS:
        block = getattr(geometry, key)
        options = sorted(block.keys() - {"type", "scale_energies", "dropout"})
        if block["type"] != "dot_product":
            reasons.append(f"{key} is {block['type']}, not dot_product")
        elif options:
            reasons.append(f"{key} has its own {', '.join(options)}")
    if not geometry.positions.startswith("relative"):
        reasons.append(f"positions are {geometry.positions}, not relative")
    if geometry.value_size != geometry.attention_head_size:
        reasons.append(
            f"value_head_size ({geometry.value_size}) differs from attention_head_size "
            f"({geometry.attention_head_size})"
        )
    return reasons


def _config(geometry: Geometry) -> Dict[str, Any]:
    # An untied `t5` computes what `mt5` does, and every release of transformers agrees on it.
    family = "umt5" if geometry.positions == "relative_per_layer" else "t5"
    gated = geometry.gated_feedforward
    activation = "gelu" if gated and geometry.activation == "gelu_new" else geometry.activation
    return {
        **{theirs: getattr(geometry, ours) for ours, theirs in CONFIG_KEYS.items()},
        # Without this key, transformers 5 gives the decoder a cache of the encoder's depth.
        "decoder_layers": geometry.num_decoder_layers,
        "model_type": family,
        "architectures": [f"{family.upper()}ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "feed_forward_proj": f"gated-{activation}" if gated else activation,
        "dense_act_fn": geometry.activation,
        "is_gated_act": gated,
        "tie_word_embeddings": _exports_tied(geometry),
    }


def _exports_tied(geometry: Geometry) -> bool:
    """transformers 4 has one switch for two facts: tied and scaled, or neither."""
    return geometry.tie_word_embeddings and geometry.scale_output and geometry.share_embeddings


def _write_shards(path: Path, tensors: Entries, write: Callable[[Path, Entries], None]) -> None:
    """One file, or for a large model several and their index, as transformers names them."""
    shards: List[Entries] = []
    sizes, room = {name: FLOAT32_BYTES * each.numel() for name, each in tensors.items()}, -1.0
    for name, tensor in tensors.items():
        if sizes[name] > room:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][name] = tensor
        room -= sizes[name]
    if len(shards) == 1:
        return write(path, tensors)
    shard_of = {}
    for number, shard in enumerate(shards, start=1):
        filename = f"{path.stem}-{number:05}-of-{len(shards):05}{path.suffix}"
        write(path.with_name(filename), shard)
        shard_of.update(dict.fromkeys(shard, filename))
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": shard_of}
    write_json(path.with_name(f"{path.name}.index.json"), index)


def _t5_weights(checkpoint: Checkpoint) -> Entries:
    """Weights with which a plain T5 computes the same: scales folded in, and lost heads zero."""
    geometry, tensors = checkpoint.geometry, entries_of(checkpoint.weights)
    if not _exports_tied(geometry) and (geometry.scale_output or geometry.tie_word_embeddings):
        scale = geometry.hidden_size**-0.5 if geometry.scale_output else 1.0
        tensors[OUTPUT_MATRIX] = _scaled(tensors.get(OUTPUT_MATRIX, tensors[EMBEDDINGS]), scale)
    if not geometry.share_embeddings:
        tensors[DECODER_EMBEDDINGS] = _scaled(tensors[EMBEDDINGS], 1.0)  # stored apart
    size = geometry.attention_head_size
    for site in SITES:
        for layer in range(geometry.num_layers(site)):
            attention = _ATTENTIONS[site].format(layer)
            if _scales_energies(geometry, site):
                name = attention + "query.weight"
                tensors[name] = _scaled(tensors[name], size**-0.5)
            heads = geometry.heads_at(site, layer)
            if len(heads) == geometry.num_attention_heads:
                continue
            kept = torch.tensor([head * size + row for head in heads for row in range(size)])
            for projection, axis in (("query", 0), ("key", 0), ("value", 0), ("output", 1)):
                name = f"{attention}{projection}.weight"
                shape = list(tensors[name].shape)
                shape[axis] = geometry.num_attention_heads * size
                tensors[name] = _spread(tensors[name], shape, axis, kept)
    return tensors


def _scaled(tensor: LazyTensor, scale: float) -> LazyTensor:
    return LazyTensor(tensor.shape, tensor.dtype, lambda: tensor.read() * scale)


def _spread(tensor: LazyTensor, shape: List[int], axis: int, places: Tensor) -> LazyTensor:
    """Zeros, with the tensor at these places of an axis."""
    return LazyTensor(
        shape, tensor.dtype, lambda: torch.zeros(shape).index_copy_(axis, places, tensor.read())
    )


def _scales_energies(geometry: Geometry, site: str) -> bool:
    return getattr(geometry, f"{site}_attention", {}).get("scale_energies", geometry.scale_energies)


@torch.no_grad()
def _probe_logits(checkpoint: Checkpoint, module_class: Type[EncoderDecoder]) -> Tensor:
    """Logits [tokens, vocabulary] for a fixed text that is longer than T5's relative positions."""
    module = _reading_as_it_runs(checkpoint, module_class)
    generator = torch.Generator().manual_seed(0)
    source, target = torch.randint(module.geometry.vocab_size, (2, 1, 140), generator=generator)
    mask = torch.ones_like(source, dtype=torch.bool)
    hidden = module.eval().decode(target, mask, module.encode(source, mask)).hidden
    return module.logits(hidden[::10])


def _reading_as_it_runs(
    checkpoint: Checkpoint, module_class: Type[EncoderDecoder]
) -> EncoderDecoder:
    """A module that holds a block's weights only while that block is called."""
    entries = entries_of(checkpoint.weights)
    zeros = {name: torch.zeros(()).expand(entry.shape) for name, entry in entries.items()}
    module = checkpoint.replace(weights=zeros).build(module_class)
    own = module.state_dict(keep_vars=True)
    names = {id(own[name]): name for name in entries}

    def fill(weights: Mapping[str, Tensor], part: nn.Module, *_: Any) -> None:
        for weight in part.state_dict(keep_vars=True).values():
            weight.data = weights[names[id(weight)]]

    for name in entries:
        if ".blocks." not in name:
            own[name].data = checkpoint.weights[name]
    for block in (*module.encoder.blocks, *module.decoder.blocks):
        block.register_forward_pre_hook(partial(fill, checkpoint.weights))
        block.register_forward_hook(partial(fill, zeros))
    return module


def _say_what_changed(checkpoint: Checkpoint, path: PathLike) -> None:
    if checkpoint.geometry.kept_heads:
        logger.warning(
            "transformers has one number of heads for a whole model, so %s has zeros for the "
            "pruned heads. Its logits are the same, but it is as large and slow as before pruning.",
            path,
        )
    if not checkpoint.geometry.share_embeddings:
        logger.warning("Load %s with transformers 5: 4 has one table for both embeddings.", path)
    if checkpoint.other_weights:
        logger.warning(
            "%s holds the T5 alone, without %s.", path, ", ".join(checkpoint.other_weights)
        )
