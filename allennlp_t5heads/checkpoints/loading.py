"""From a source and the keys of a `module` block to a module, with stored or random weights."""

from typing import Any, Dict, Mapping, Optional, Tuple, Type

from allennlp_t5heads.checkpoints.checkpoint import Checkpoint, Module
from allennlp_t5heads.checkpoints.source import Source
from allennlp_t5heads.checkpoints.stored_config import only_registered_parts
from allennlp_t5heads.checkpoints.vocabulary import with_vocab_size
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.geometry import Geometry

ATTENTION_KEYS = ("encoder_attention", "decoder_attention")
# The keys that decide which tensors exist and how large they are.
_SHAPE_KEYS = """vocab_size hidden_size num_attention_heads attention_head_size value_head_size
    feedforward_size num_encoder_layers num_decoder_layers kept_heads gated_feedforward bias norm
    norm_position positions relative_attention_num_buckets tie_word_embeddings share_embeddings
    """.split()
_REMEDY = "Remove the key, or set load_weights to false to train that model from random weights."


def load_module(
    module_class: Type[Module],
    source: Source,
    changes: Mapping[str, Any],
    load_weights: bool = True,
    weights_path: Optional[PathLike] = None,
    precision: str = "float32",
    device: Any = None,
    **options: Any,
) -> Tuple[Module, Optional[Checkpoint]]:
    """The module, and what it was read from if its weights are not random.

    `changes` are the keys of a `module` block, and `options` go to the constructor.
    """
    changes = dict(changes)
    module_type = changes.pop("type", source.module_type)
    if not load_weights:
        if weights_path is not None:
            raise InputError("weights_path is set, but load_weights is false. Remove one of them.")
        geometry = _fresh_geometry(source, module_type, getattr(module_class, "defaults", {}))
        geometry, is_meta = geometry.replace(**changes), str(device) == "meta"
        with only_registered_parts(source.name, given=changes):
            module: Any = module_class.from_geometry(geometry, not is_meta, **options)
        if is_meta:
            module.adopt_weights(module.state_dict(), device=device)
            module.unread.clear()
        return module, None
    refuse_change("type", module_type, source.module_type, source.name)
    size = source.geometry.replace(**changes).vocab_size  # finds a misspelt key before a download
    tokens, rows = len(source.tokenizer), source.geometry.vocab_size
    fits_tokenizer = size != rows and (size == tokens or size > tokens > rows)
    if fits_tokenizer:
        del changes["vocab_size"]
    checkpoint = source.read(weights_path, overridden=changes, files=False)
    if fits_tokenizer:
        checkpoint = with_vocab_size(checkpoint, size)
    checkpoint = checkpoint.replace(geometry=override(checkpoint.geometry, changes, source.name))
    return checkpoint.build(module_class, changes, precision, device, **options), checkpoint


def _fresh_geometry(source: Source, module_type: str, defaults: Mapping[str, Any]) -> Geometry:
    if source.has_geometry and module_type == source.module_type:
        base = source.geometry
        blocks = {key: dict(getattr(base, key)) for key in ATTENTION_KEYS}
        for block in blocks.values():
            block.pop("precomputed", None)
        return base.replace(vocab_size=max(base.vocab_size, len(source.tokenizer)), **blocks)
    return Geometry.from_dict(defaults).replace(
        vocab_size=len(source.tokenizer),
        pad_token_id=source.tokenizer.pad_id,
        eos_token_id=source.tokenizer.eos_id,
        decoder_start_token_id=source.tokenizer.pad_id,
    )


def override(stored: Geometry, changes: Mapping[str, Any], origin: str) -> Geometry:
    """`stored` with `changes`, none of which may contradict the weights that it describes."""
    wanted = stored.replace(**changes)
    has_position_table = stored.positions == "learned" or any(
        getattr(stored, key)["type"] != "dot_product" for key in ATTENTION_KEYS
    )
    for key in _SHAPE_KEYS + (["max_positions"] if has_position_table else []):
        attribute = "value_size" if key == "value_head_size" else key
        refuse_change(key, getattr(wanted, attribute), getattr(stored, attribute), origin)
    blocks: Dict[str, Any] = {}
    for key in ATTENTION_KEYS:
        stored_block, wanted_block = getattr(stored, key), getattr(wanted, key)
        if isinstance(changes.get(key), Mapping):
            wanted_block = changes[key]  # a partial block keeps the stored type
        for option in sorted(wanted_block.keys() & stored_block.keys(), key="type".__ne__):
            refuse_change(f"{key}.{option}", wanted_block[option], stored_block[option], origin)
        blocks[key] = {**stored_block, **wanted_block}
    return wanted.replace(**blocks)


def refuse_change(key: str, wanted: Any, stored: Any, origin: str) -> None:
    if wanted != stored:
        raise InputError(
            f"module.{key} is {wanted!r}, but the weights of {origin} have {stored!r}. {_REMEDY}"
        )
