"""Prepares trained modules for decoding, and notices when that has to be done again."""

import copy
import threading
from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor, nn

from allennlp_t5heads.attention.dot_product import DotProductAttention
from allennlp_t5heads.compat.kernels import on_cpu
from allennlp_t5heads.compat.serialization import is_as_in_file
from allennlp_t5heads.decoding.output_layer import OutputLayer
from allennlp_t5heads.decoding.packing import PackedLinear, is_packable
from allennlp_t5heads.decoding.stepper import Stepper
from allennlp_t5heads.decoding.sublayers import PreparedAttention, PreparedFeedForward
from allennlp_t5heads.layers.batches import IdLists, Tokens
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.layers.linear import has_hooks
from allennlp_t5heads.layers.precision import has_int8, warn_once_if_slow, without_autocast
from allennlp_t5heads.modules.block import Block, FeedForward
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.modules.stack import StackOutput

_ENCODER_TOKENS = 1024  # at a time on a CPU, so that the activations stay in its cache


class PreparedDecoder:
    """A model frozen for decoding. It holds no search's state, so threads may share it."""

    @torch.no_grad()
    def __init__(self, module: EncoderDecoder, precision: str = "float32") -> None:
        self.geometry, self.device = module.geometry, module.device
        warn_once_if_slow(precision, self.device)
        if precision == "int8" and not has_int8(self.device):
            precision = "float32"
        parts = self.parts = EncoderDecoder()
        parts.geometry, parts.token_embeddings = module.geometry, module.token_embeddings
        with without_autocast(self.device):
            # The encoder has many rows at once, so in float32 a packed copy would gain little.
            parts.encoder = module.encoder
            if precision != "float32":
                parts.encoder = _prepared(module.encoder, precision, for_steps=False)
            parts.decoder = _prepared(module.decoder, precision, for_steps=True)
            self.output = OutputLayer(module.lm_head, module.output_scale, precision)

    def start(self, sources: IdLists, beams: int) -> Stepper:
        """Encode sources that are sorted longest first, and get ready for their first step."""
        ids, mask = Tokens.padded(sources, self.device)
        self.parts.encoder.check_length(ids.size(1))
        pieces, start = [], 0
        while start < len(sources):
            length = len(sources[start])
            stop = start + max(1, _ENCODER_TOKENS // length) if on_cpu(ids) else len(sources)
            piece = self.parts.encode(ids[start:stop, :length], mask[start:stop, :length])
            pieces.append(piece.hidden)
            start = stop
        return Stepper(self.parts.decoder, StackOutput(torch.cat(pieces), Layout(mask)), beams)


def _prepared(module: Any, precision: str, for_steps: bool) -> Any:
    """A stand-in for `module`. Whatever has a hook, or a class that is not ours, stays itself."""
    if is_packable(module):
        return PackedLinear(module, precision)
    is_ours = type(module).__module__.startswith("allennlp_t5heads.")
    # Gradient checkpointing replaces a block's `forward`, and has no part in decoding.
    is_patched = "forward" in vars(module) and not isinstance(module, Block)
    if not (is_ours or type(module) is nn.ModuleList) or is_patched or has_hooks(module):
        return module
    projections = [child for child in module.children() if not isinstance(child, nn.Embedding)]
    if not module.training and all(map(is_packable, projections)):
        if type(module) is FeedForward:
            return PreparedFeedForward(module, precision)
        if type(module) is DotProductAttention and for_steps:
            return PreparedAttention(module, precision)
    stand_in = copy.copy(module)
    vars(stand_in).pop("forward", None)
    stand_in._modules = {
        name: _prepared(child, precision, for_steps) for name, child in module.named_children()
    }
    return stand_in


class DecoderCache:
    """Keeps a module's prepared decoder for as long as the module stays as it was."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: Optional[Tuple[Any, PreparedDecoder]] = None

    def get(self, module: EncoderDecoder, precision: str) -> PreparedDecoder:
        with self._lock:
            state = precision, _state_of(module)
            if self._kept is None or self._kept[0] != state:
                self._kept = None  # so that two are never in memory at once
                self._kept = state, PreparedDecoder(module, precision)
            return self._kept[1]

    def clear(self) -> None:
        with self._lock:
            self._kept = None

    def __reduce__(self) -> Tuple[type, Tuple[()]]:
        return DecoderCache, ()  # Packed weights can be neither copied nor pickled.


def _state_of(module: EncoderDecoder) -> List[Any]:
    """A value that changes when the layers, their settings, their hooks or their weights do."""
    state: List[Any] = []
    samples = [torch.zeros(0, device=module.device)]
    for part in module.modules():
        settings = [value for value in vars(part).values() if type(value) in (bool, int, float)]
        adapters = [repr(vars(part).get(name)) for name in ("scaling", "_active_adapter")]
        state.append((id(part), type(part), has_hooks(part), id(vars(part).get("forward"))))
        state.append((settings, adapters))
        if isinstance(part, nn.Linear):
            for weight in part.parameters(recurse=False):
                state.append((id(weight), weight.device, weight.is_inference() or weight._version))
                if is_as_in_file(weight):  # Reading it would bring it back into memory.
                    state.append(weight.data_ptr())
                else:
                    samples.append(_diagonal(weight.detach()))
    return [*state, torch.cat(samples).double().cpu().numpy().tobytes()]


def _diagonal(weight: Tensor) -> Tensor:
    """An entry or so from every row and column: torch does not count writes through `.data`."""
    return weight.reshape(-1)[:: max(min(weight.shape) - 1, 1) if weight.dim() == 2 else 1]
