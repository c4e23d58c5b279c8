"""The memory that a model needs, counted from its sizes. A batch's activations are left out."""

from typing import Any, Dict, Iterable, Sequence

from torch import nn

from allennlp_t5heads.attention.base import HeadAttention
from allennlp_t5heads.layers.precision import FLOAT32_BYTES
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

PROCESSES = (2, 4, 8)

_BYTES = {"float32": FLOAT32_BYTES, "bfloat16": 2, "int8": 1}
_TRAINED = 4 * FLOAT32_BYTES  # a weight, its gradient and AdamW's two moments, in any precision
_GRADIENT = FLOAT32_BYTES
_GATHERED = 3  # blocks that a sharded process holds whole at once
_LORA_RANK, _LORA_TARGETS = 8, ("query", "value")


def memory_needs(module: EncoderDecoder, processes: Sequence[int]) -> Dict[str, Any]:
    """Bytes in each process, by job and precision. The module's weights need not be filled."""
    blocks = [*module.encoder.blocks, *module.decoder.blocks]
    layers = [(name, part) for block in blocks for name, part in block.named_modules()]
    linear = [(name, part) for name, part in layers if isinstance(part, nn.Linear)]
    adapted = [part for name, part in linear if name.endswith(_LORA_TARGETS)]
    total, matrices = _count([module]), _count_matrices(part for _, part in linear)
    tables = _count_matrices(
        [module.token_embeddings, module.encoder.token_embeddings, module.lm_head]
    )
    output, block = module.lm_head.weight.numel(), max(_count([each]) for each in blocks)
    adapters = sum(_LORA_RANK * sum(part.weight.shape) for part in adapted)
    narrowed = {"float32": 0, "bfloat16": matrices + tables, "int8": matrices}
    held = {name: _BYTES[name] * n + FLOAT32_BYTES * (total - n) for name, n in narrowed.items()}
    # The engine screens the output layer with a narrow copy of it.
    screen = {"float32": 2 * output, "bfloat16": 0, "int8": output}

    def training(alone: int, trained: int, shared_out: int, gathered: int) -> Dict[str, Any]:
        sharded = {str(n): shared_out // n + _GATHERED * gathered for n in processes if n > 1}
        # Replicas exchange their gradients through a second copy.
        return {"alone": alone, "replicated": alone + _GRADIENT * trained, "sharded": sharded}

    # A sharded backward pass holds two more copies of its share of a table.
    whole, gathered = _TRAINED * total, (FLOAT32_BYTES + _GRADIENT) * block
    full = training(whole, total, whole + 2 * _GRADIENT * output, gathered)
    lora = {}
    for precision in ("float32", "bfloat16"):
        size, state = _BYTES[precision], held[precision] + _TRAINED * adapters
        merged = size * _count_matrices(adapted)  # for the search of a validation
        lora[precision] = training(state + merged, adapters, state, size * block)
    return {
        "predict": {precision: held[precision] + screen[precision] for precision in held},
        "cache": {name: max(size, 2) * cached_values(module) for name, size in _BYTES.items()},
        "train": dict.fromkeys(lora, full),
        "lora": lora,
    }


def cached_values(module: EncoderDecoder) -> int:
    """How many numbers a search keeps for one source token and one output token."""
    return sum(
        getattr(attention, part).out_features
        for attention in module.decoder.modules()
        for part in ("key", "value")
        if isinstance(attention, HeadAttention) and hasattr(attention, part)
    )


def _count(parts: Iterable[nn.Module]) -> int:
    return sum(weight.numel() for part in parts for weight in part.parameters())


def _count_matrices(layers: Iterable[Any]) -> int:
    """A tied one counts once."""
    return sum(weight.numel() for weight in {layer.weight for layer in layers})
