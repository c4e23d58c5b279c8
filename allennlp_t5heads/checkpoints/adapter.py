"""LoRA adapters in peft's format. Merging one is plain arithmetic, so both stacks can do it."""

import re
from functools import partial
from pathlib import Path
from typing import Any, Dict, Mapping, NamedTuple, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.checkpoints.location import Location, portable_name
from allennlp_t5heads.checkpoints.weight_files import (
    as_weights,
    read_weight_file,
    write_safetensors,
)
from allennlp_t5heads.checkpoints.weight_names import (
    EMBEDDINGS,
    Tensors,
    our_name,
    sharing_in,
    their_name,
    with_aliases,
    without_aliases,
)
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.layers.lazy import Entries, LazyTensor, entries_of

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_KEY = "base_model_name_or_path"
_PEFT_PREFIX = "base_model.model."
_TOKEN_ROWS = ".trainable_tokens_delta"  # despite the name, these replace the rows
# Settings that merging applies, that the stored tensors already show, or that only training reads.
_HONOURED = """r lora_alpha use_rslora use_dora rank_pattern alpha_pattern modules_to_save bias
    target_modules exclude_modules layers_to_transform layers_pattern base_model_name_or_path
    revision lora_dropout inference_mode fan_in_fan_out eva_config auto_mapping peft_version
    runtime_config megatron_core qalora_group_size trainable_token_indices ensure_weight_tying
    modules_to_tie target_modules_to_tie""".split()
_ALLOWED_VALUES: Dict[str, list] = {
    "peft_type": ["LORA"],
    "task_type": ["SEQ_2_SEQ_LM"],
    # The other ways to start an adapter also change the base weights.
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class Adapter(NamedTuple):
    settings: Mapping[str, Any]  # the keys of adapter_config.json
    tensors: Tensors  # under our names, such as ...query.lora_A.weight

    def settings_in(self, folder: Path) -> Dict[str, Any]:
        """As a file in `folder` stores them."""
        settings = {key: value for key, value in self.settings.items() if key != "base"}
        base = portable_name(settings.get(BASE_KEY) or "", folder, is_shared=True)
        return {**settings, BASE_KEY: base}

    def save_tensors(self, folder: Path) -> None:
        named = {_PEFT_PREFIX + their_name(name): each for name, each in self.tensors.items()}
        write_safetensors(folder / ADAPTER_WEIGHTS, named)


def read_settings(location: Location) -> Dict[str, Any]:
    """adapter_config.json, unless it turns on something that merging would leave out."""
    settings = {"r": 8, "lora_alpha": 8, **location.read_json(ADAPTER_CONFIG)}
    for key in sorted(settings, key="peft_type".__ne__):
        value = settings[key]
        if value and key not in _HONOURED and value not in _ALLOWED_VALUES.get(key, ()):
            raise InputError(
                f"{location.name}: {ADAPTER_CONFIG} sets {key} to {value!r}, which is not "
                "supported. If peft can merge this adapter (merge_and_unload), give the result."
            )
    return settings


def base_name(settings: Mapping[str, Any]) -> str:
    return "@".join(filter(None, [settings.get(BASE_KEY), settings.get("revision")]))


def read_tensors(location: Location) -> Tensors:
    filename = next(filter(location.has, (ADAPTER_WEIGHTS, "adapter_model.bin")), ADAPTER_WEIGHTS)
    stored = read_weight_file(location.fetch(filename))
    tensors = {our_name(name.replace(_PEFT_PREFIX, "", 1)): stored[name] for name in stored}
    return as_saved(tensors, location.name)


def as_saved(stored: Entries, origin: str) -> Tensors:
    """An adapter's tensors, without the parts that peft's live layers add to a name."""
    return {
        re.sub(r"\.(default|base_layer|token_adapter)\b", "", name): each.read()
        for name, each in as_weights(stored, origin).items()
    }


def merge(
    geometry: Geometry, base: Entries, adapter: Adapter, origin: str
) -> Tuple[Geometry, Entries]:
    """The model that computes what the base does with the adapter on it."""
    whole: Entries = {}  # those that replace a tensor of the base
    layers: Dict[str, Tensors] = {}
    for name, tensor in adapter.tensors.items():
        layer, is_lora, part = name.partition(".lora_")
        if is_lora:
            layers.setdefault(layer, {})[part.replace(".weight", "")] = tensor
        elif not name.endswith(_TOKEN_ROWS):
            whole[name] = LazyTensor.of(tensor)
    # Resized embeddings replace every use of the table. A module that peft copied replaces one.
    if EMBEDDINGS in whole and "shared" not in (adapter.settings.get("modules_to_save") or ()):
        base = {**base, EMBEDDINGS: whole[EMBEDDINGS]}
    weights = {**with_aliases(base), **whole}
    _put_token_rows(weights, adapter, origin)
    for layer, parts in layers.items():
        name = layer + ".weight"
        try:
            weights[name] = _merged_matrix(
                weights[name], parts, their_name(layer), adapter.settings
            )
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{origin}: the adapter of {their_name(layer)} does not fit the base model or "
                f"{ADAPTER_CONFIG} ({error}). Check base_model_name_or_path and r."
            ) from error
    weights = without_aliases(weights, geometry.tie_word_embeddings, geometry.share_embeddings)
    return geometry.replace(vocab_size=len(weights[EMBEDDINGS]), **sharing_in(weights)), weights


def _put_token_rows(weights: Entries, adapter: Adapter, origin: str) -> None:
    """`trainable_token_indices`. As in peft, the shared table's go wherever a layer has none."""
    stored = {
        name.replace(_TOKEN_ROWS, ".weight"): rows
        for name, rows in adapter.tensors.items()
        if name.endswith(_TOKEN_ROWS)
    }
    listed = adapter.settings.get("trainable_token_indices")
    try:
        if listed and not stored:
            raise ValueError("none is stored")
        for name, rows in stored.items():
            ids, layer = listed, their_name(name).replace(".weight", "")
            if isinstance(listed, dict):
                ids = listed[next(filter(layer.endswith, listed), "shared")]
            users = with_aliases({name: rows}).keys() - stored if name == EMBEDDINGS else ()
            for user in (name, *users):
                table, places = weights[user], torch.LongTensor(ids)
                fits = rows.shape == (len(places), *table.shape[1:])
                if not (fits and 0 <= places.min() and places.max() < len(table)):
                    raise ValueError(f"they are {list(rows.shape)}, for the ids {ids}")
                make = partial(_with_rows, table, places, rows)
                weights[user] = LazyTensor(table.shape, table.dtype, make)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{origin}: the adapter's rows do not fit the base model or trainable_token_indices "
            f"in {ADAPTER_CONFIG} ({error}). Check that key and {BASE_KEY}."
        ) from error


def _with_rows(table: LazyTensor, places: Tensor, rows: Tensor) -> Tensor:
    return table.read().index_copy(0, places, rows)


def _merged_matrix(
    base: LazyTensor, parts: Tensors, layer: str, settings: Mapping[str, Any]
) -> LazyTensor:
    def setting(key: str, patterns_key: str) -> Any:
        patterns = settings.get(patterns_key) or {}
        matching = (patterns[each] for each in patterns if re.fullmatch(rf"(.*\.)?({each})", layer))
        return next(matching, settings[key])

    is_table = "embedding_A" in parts
    down, up = (parts.pop(f"embedding_{side}" if is_table else side) for side in "AB")
    magnitude = parts.pop("magnitude_vector", None)  # DoRA's
    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    if len(down) != rank:
        raise ValueError(f"its rank is {len(down)}, not {rank}")
    if parts or (magnitude is not None) != bool(settings.get("use_dora")):
        raise ValueError(f"lora_{min(parts, default='magnitude_vector')} is unused or missing")
    scale = alpha / (rank**0.5 if settings.get("use_rslora") else rank)
    outputs, inputs = reversed(base.shape) if is_table else base.shape
    shapes = [list(each.shape) for each in (up, down, magnitude) if each is not None]
    if shapes != [[outputs, rank], [rank, inputs], [outputs]][: len(shapes)]:
        raise ValueError(f"its tensors are {shapes}, and the weight is {list(base.shape)}")

    def make() -> Tensor:
        # Shape: [outputs, inputs]
        matrix = (base.read().t() if is_table else base.read()).addmm(up, down, alpha=scale)
        if magnitude is not None:
            matrix *= (magnitude / matrix.norm(dim=1))[:, None]
        return matrix.t().contiguous() if is_table else matrix

    return LazyTensor(base.shape, base.dtype, make)


def fingerprint(weights: Mapping[str, Any]) -> float:
    """Tells one base model from another, while reading very little of it."""
    total = 0.0
    for entry in entries_of(weights).values():
        rows = slice(-(-256 // max(1, entry.shape[1:].numel()))) if entry.dim() else None
        total += entry.read(rows=rows).flatten()[:256].double().sum().item()
    return total


def require_same_base(weights: Mapping[str, Any], settings: Mapping[str, Any], run: str) -> None:
    if abs(fingerprint(weights) - settings["base"]["fingerprint"]) > 1e-4:
        raise InputError(
            f"The base model does not have the weights that {run} began with, which were those of "
            f"{base_name(settings)}. Put them back, or use the run's model.tar.gz."
        )
