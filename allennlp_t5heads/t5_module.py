"""The encoder-decoder behind the interface of AllenNLP's `T5` module."""

import dataclasses
import logging
from typing import Any, ClassVar, Dict, List, Optional, Tuple, Type

import torch
import torch.nn.functional as F
from allennlp.common import Lazy, Params
from allennlp.modules.transformer.t5 import T5, T5Output
from allennlp.nn.beam_search import BeamSearch
from allennlp.nn.checkpoint import (
    CheckpointWrapper,
    FairScaleCheckpointWrapper,
    TorchCheckpointWrapper,
)
from allennlp.nn.parallel import DdpAccelerator
from torch import Tensor, nn

from allennlp_t5heads.attention.site import HeadRecord
from allennlp_t5heads.checkpoints import open_source
from allennlp_t5heads.checkpoints.loading import load_module
from allennlp_t5heads.decoding import runners
from allennlp_t5heads.decoding.jobs import Request
from allennlp_t5heads.decoding.scheduler import Scheduler
from allennlp_t5heads.decoding.settings import with_parts_of
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import SITES, Geometry
from allennlp_t5heads.layers.batches import Tokens
from allennlp_t5heads.layers.precision import wide_type
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.modules.stack import StackOutput

logger = logging.getLogger(__name__)

_IGNORED_LABEL = -100


@T5.register("t5heads")
class T5HeadsModule(EncoderDecoder, T5):
    """T5 with heads of any size. `settings` are the fields of `Geometry`."""

    defaults: ClassVar[Dict[str, Any]] = {}

    @property
    def has_adapters(self) -> bool:
        return hasattr(self, "peft_config")

    def __init__(
        self,
        *,
        beam_search: Optional[Lazy[BeamSearch]] = None,
        output_attentions: bool = False,
        output_all_hidden_states: bool = False,
        checkpoint_wrapper: Optional[CheckpointWrapper] = None,
        ddp_accelerator: Optional[DdpAccelerator] = None,
        initialize: bool = True,
        **settings: Any,
    ) -> None:
        # Not the parent's constructor: it builds the stock stacks.
        nn.Module.__init__(self)
        if "model_dim" in settings:  # the parent's name for it
            settings["hidden_size"] = settings.pop("model_dim")
        settings = Params(settings).as_dict(quiet=True)
        self.build(Geometry.from_dict({**self.defaults, **settings}), initialize)
        self.wrap_blocks(checkpoint_wrapper, ddp_accelerator)
        self.generation_config: Dict[str, Any] = {}  # the checkpoint's generation_config.json
        self.output_attentions = output_attentions
        self.output_all_hidden_states = output_all_hidden_states
        self.model_dim = self.geometry.hidden_size
        self.pad_token_id = self.geometry.pad_token_id
        self.eos_token_id = self.geometry.eos_token_id
        self.decoder_start_token_id = self.geometry.decoder_start_token_id
        self._tie_word_embeddings = self.geometry.tie_word_embeddings
        if beam_search is None:
            max_steps = min(100, self.decoder.positions.limit or 100)
            self.beam_search = BeamSearch(self.eos_token_id, max_steps=max_steps, beam_size=3)
        else:
            self.beam_search = beam_search.construct(end_index=self.eos_token_id)

    @classmethod
    def from_geometry(
        cls, geometry: Geometry, initialize: bool = True, **kwargs: Any
    ) -> "T5HeadsModule":
        return cls(initialize=initialize, **{**geometry.to_dict(), **kwargs})

    @classmethod
    def from_pretrained_module(  # type: ignore[override]
        cls,
        model_name: str,
        *,
        load_weights: bool = True,
        weights_path: Optional[str] = None,
        **kwargs: Any,
    ) -> "T5HeadsModule":
        """Load a hub name, a folder or an archive. `kwargs` go to the constructor."""
        fields = [field.name for field in dataclasses.fields(Geometry)]
        changes = {key: kwargs.pop(key) for key in fields if key in kwargs}
        with open_source(model_name, with_weights=load_weights) as source:
            return load_module(cls, source, changes, load_weights, weights_path, **kwargs)[0]

    def wrap_blocks(self, *wrappers: Any) -> None:
        """Apply gradient checkpointing or sharding to each block. `None` is skipped."""
        for wrapper in filter(None, wrappers):
            if type(wrapper) is FairScaleCheckpointWrapper:
                # It recomputes bfloat16 in another type, and restores only one GPU's generator.
                logger.info("torch's checkpoint wrapper stands in for FairScale's: no offloading.")
                wrapper = TorchCheckpointWrapper()
            for stack in (self.encoder, self.decoder):
                for index, block in enumerate(stack.blocks):
                    stack.blocks[index] = wrapper.wrap_module(block)

    def refuse_training_if_precomputed(self) -> None:
        if self.training and self.held_precision != "float32" and not self.has_adapters:
            raise InputError(
                f"This model holds its weights in {self.held_precision}, which cannot train. To "
                "train it, give its name as a config's model_name."
            )
        if self.training and self.is_precomputed:
            raise InputError(
                "A precomputed model has lost the weights that training needs. "
                "Train the archive that it was made from, and precompute again."
            )

    def train(self, mode: bool = True) -> "T5HeadsModule":
        if mode:
            runners.forget(self)  # Its copies of the weights would only take up room.
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Every move to another device or type passes here."""
        runners.forget(self)
        return super()._apply(*args, **kwargs)

    def _beams(self, source: Tokens) -> Tuple[Tensor, Tensor]:
        """Tokens [B, beams, steps] and scores [B, beams], best first, as the parent gives them."""
        width, end = self.beam_search.beam_size, self.eos_token_id
        options = with_parts_of(self.beam_search).updated(n_best=width)
        requests = [Request(ids, options) for ids in source.unpadded()]
        found = Scheduler(self, slots=len(requests)).run(requests)
        steps = max(len(output.tokens) for outputs in found for output in outputs)
        tokens = torch.full((len(found), width, steps), end)
        dtype = wide_type(self.token_embeddings.weight.dtype)
        scores = torch.full((len(found), width), -torch.inf, dtype=dtype)
        for row, outputs in enumerate(found):
            for beam, output in enumerate(outputs):
                tokens[row, beam, : len(output.tokens)] = torch.tensor(output.tokens)
                scores[row, beam] = output.score
        return tokens.to(self.device), scores.to(self.device)

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        attention_mask: Optional[Tensor] = None,
        labels: Optional[Tensor] = None,
        decoder_attention_mask: Optional[Tensor] = None,
    ) -> T5Output:
        """The parent's interface, with full logits. Padding has no loss, and states of zeros."""
        self.refuse_training_if_precomputed()
        if labels is None and self.training:
            raise ValueError("Training needs labels.")
        weights: Dict[str, List[Tensor]] = {site: [] for site in SITES}

        def keep_weights(record: HeadRecord) -> None:
            weights[record.site].append(record.weights)

        probe = keep_weights if self.output_attentions else None
        result: Dict[str, Any] = {}

        def report(stack: str, output: StackOutput, trace: List[Tensor]) -> None:
            result[f"{stack}_last_hidden_state"] = output.layout.pad(output.hidden)
            if self.output_all_hidden_states:
                result[f"{stack}_all_hidden_states"] = [output.layout.pad(h) for h in trace]

        if attention_mask is None:
            attention_mask = input_ids != self.pad_token_id
        trace: List[Tensor] = []
        source = self.encode(input_ids, attention_mask, probe, trace=trace)
        report("encoder", source, trace)
        if labels is not None:
            labels, trace = labels.long(), []
            counted = labels != _IGNORED_LABEL
            if decoder_attention_mask is None:
                counted &= labels != self.pad_token_id
                # A label ignored in mid-sentence still has a slot that later ones attend to.
                decoder_attention_mask = counted.flip(1).cumsum(1).flip(1) > 0
            inputs = self.shift_right(labels.masked_fill(labels < 0, self.pad_token_id))
            target = self.decode(inputs, decoder_attention_mask, source, probe, trace=trace)
            report("decoder", target, trace)
            logits = self.logits(target.hidden)
            gold = target.layout.pack(labels.masked_fill(~counted, _IGNORED_LABEL))
            result.update(logits=target.layout.pad(logits), loss=F.cross_entropy(logits, gold))
        if not self.training:
            tokens, scores = self._beams(Tokens(input_ids, attention_mask.bool()))
            result.update(predictions=tokens, predicted_log_probs=scores)
        result.update({f"{site}_attentions": weights[site] or None for site in SITES})
        return T5Output(**result)


@T5.register("transformer")
class TransformerModule(T5HeadsModule):
    """The defaults are the paper's base model."""

    defaults = {
        "bias": True,
        "norm": "layer",
        "norm_position": "post",
        "norm_epsilon": 1e-5,
        "positions": "sinusoidal",
        "scale_embeddings": True,
        "scale_energies": True,
        "scale_output": False,
        # The paper's dropout acts on embeddings and residual branches alone.
        "attention_dropout": 0.0,
        "activation_dropout": 0.0,
    }


def find_module_class(module_type: str) -> Type[T5HeadsModule]:
    """The class that a `module` block or an archive names by its `type`."""
    registered = {name: T5.resolve_class_name(name)[0] for name in T5.list_available()}
    classes = {name: cls for name, cls in registered.items() if issubclass(cls, T5HeadsModule)}
    if not isinstance(module_type, str) or module_type not in classes:
        raise InputError(
            f"module.type is {module_type!r}, but must be one of {', '.join(classes)}. "
            "A class of your own needs --include-package."
        )
    return classes[module_type]
