"""The one encoder-decoder behind every family, and the weights that it holds."""

from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence, Set

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allennlp_t5heads.attention import direct, dot_product  # noqa: F401 (they register variants)
from allennlp_t5heads.attention.positional import PosNetAttention
from allennlp_t5heads.attention.site import Probe, Site
from allennlp_t5heads.attention.span import Span
from allennlp_t5heads.compat import release_freed_memory
from allennlp_t5heads.compat.kernels import on_cpu
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.layers.integers import IntegerLinear, LazyIntegers
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.layers.lazy import Entries, LazyTensor, entries_of
from allennlp_t5heads.layers.linear import Linear, is_plain
from allennlp_t5heads.layers.precision import widened
from allennlp_t5heads.modules.stack import Stack, StackOutput

_LARGE_TABLE = 1 << 26  # weights; mT5's embeddings have more, and T5's fewer


def with_rows(
    matrix: Tensor, size: int, spellings: Sequence[List[int]] = (), is_output: bool = True
) -> Tensor:
    """A matrix [tokens, D] cut or grown to `size` rows. `spellings` has old ids for each new one.

    Training hardly moves a row of T5's, and LoRA not at all, so a new row must be usable as it
    starts: apart from every other, and near the tokens that spelled it before. As an output it
    stays far enough behind these that the model seldom writes it before it has been taught to.
    """
    if size <= len(matrix):
        return matrix[:size].clone()
    nearness, spread = (0.5, 1.0) if is_output else (1.0, 0.5)
    mean, generator = matrix.mean(0), torch.Generator().manual_seed(len(matrix))
    noise = torch.randn(size - len(matrix), len(mean), generator=generator).to(matrix)
    rows = mean + spread * matrix.std(0) * noise
    for row, ids in zip(rows, spellings):
        row += nearness * (matrix[ids].mean(0) - mean) if ids else 0
    return torch.cat([matrix, rows])


def _require_fit(entries: Entries, own: Mapping[str, Tensor], origin: str) -> None:
    found = {id(own[name]) for name in entries if name in own}
    problems = [f"{name} is unused" for name in entries if name not in own]
    for name, weight in own.items():
        if id(weight) not in found:
            problems.append(f"{name} is missing")
            found.add(id(weight))
        elif name in entries and entries[name].shape != weight.shape:
            shapes = list(entries[name].shape), list(weight.shape)
            problems.append("{} has shape {} instead of {}".format(name, *shapes))
    if problems:
        more = f", and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(
            f"{origin and origin + ': '}The weights do not fit the model: "
            f"{'; '.join(problems[:5])}{more}."
        )


class EncoderDecoder(nn.Module):
    @classmethod
    def from_geometry(cls, geometry: Geometry, initialize: bool = True) -> "EncoderDecoder":
        module = cls()
        module.build(geometry, initialize)
        return module

    def build(self, geometry: Geometry, initialize: bool) -> None:
        """Make all parts anew. Without `initialize`, large weights are only shapes."""
        self.geometry = geometry
        self.unread: Entries = {}  # for the parameters that are on the meta device
        vocabulary, width = geometry.vocab_size, geometry.hidden_size

        def table() -> Tensor:
            return torch.empty(vocabulary, width, device=None if initialize else "meta")

        def embeddings() -> nn.Embedding:
            return nn.Embedding(vocabulary, width, _weight=table())

        self.token_embeddings = embeddings()  # the decoder's, where the two differ
        source_embeddings = self.token_embeddings if geometry.share_embeddings else embeddings()
        self.encoder = Stack(geometry, False, source_embeddings, initialize)
        self.decoder = Stack(geometry, True, self.token_embeddings, initialize)
        self.lm_head = Linear(width, vocabulary, bias=False, initialize=False)
        is_tied = geometry.tie_word_embeddings
        self.lm_head.weight = self.token_embeddings.weight if is_tied else nn.Parameter(table())
        if initialize:
            # Both the stacks' inputs and the logits start with a variance of about 1.
            for each in dict.fromkeys([self.token_embeddings, source_embeddings]):
                nn.init.normal_(each.weight, std=width**-0.5 if geometry.scale_embeddings else 1.0)
            if not is_tied:
                nn.init.normal_(self.lm_head.weight, std=width**-0.5 / self.output_scale)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def output_scale(self) -> float:
        return self.geometry.hidden_size**-0.5 if self.geometry.scale_output else 1.0

    def shift_right(self, labels: Tensor) -> Tensor:
        """The decoder's inputs under teacher forcing."""
        start = self.geometry.decoder_start_token_id
        return F.pad(labels[:, :-1], (1, 0), value=start).clamp(min=0)

    def encode(
        self,
        token_ids: Tensor,
        mask: Tensor,
        probe: Optional[Probe] = None,
        trace: Optional[List[Tensor]] = None,
    ) -> StackOutput:
        layout = Layout(mask)
        site = Site("encoder", layout, layout, Span.between(layout, layout), probe=probe)
        embedded = self.encoder.token_embeddings(layout.pack(token_ids))
        table = self.token_embeddings.weight
        if embedded.requires_grad and on_cpu(table) and table.numel() >= _LARGE_TABLE:
            # The table's gradient comes last, and can take the room of the freed activations.
            embedded.register_hook(lambda _: release_freed_memory())
        return self.encoder(embedded, site, trace=trace)

    def decode(
        self,
        token_ids: Tensor,
        mask: Tensor,
        source: StackOutput,
        probe: Optional[Probe] = None,
        trace: Optional[List[Tensor]] = None,
        alter_inputs: Optional[Callable[[Tensor], Tensor]] = None,
    ) -> StackOutput:
        """One pass over whole targets. `alter_inputs` may change the embedded real tokens."""
        layout = Layout(mask)
        own_span = Span.between(layout, layout, causal=True)
        cross_span = Span.between(layout, source.layout)
        ids, table = layout.pack(token_ids), self.token_embeddings
        is_shared = self.geometry.share_embeddings and source.hidden.requires_grad
        if is_shared and is_plain(table, nn.Embedding):
            # Autograd adds this sparse gradient into the encoder's dense one, which saves a second
            # vocabulary-sized table of zeros.
            embedded = F.embedding(ids, table.weight, sparse=True)
        else:
            embedded = table(ids)
        embedded = widened(embedded)
        return self.decoder(
            embedded if alter_inputs is None else alter_inputs(embedded),
            Site("decoder", layout, layout, own_span, probe=probe),
            Site("cross", layout, source.layout, cross_span, probe=probe),
            source.hidden,
            trace,
        )

    def scale_output(self, hidden: Tensor) -> Tensor:
        return hidden * self.output_scale if self.geometry.scale_output else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """From the decoder's states [tokens, D] to [tokens, vocabulary], in their own type."""
        return self.lm_head(self.scale_output(hidden)).to(hidden.dtype)

    def adopt_weights(
        self,
        weights: Mapping[str, Any],
        precision: str = "float32",
        device: Any = None,
        origin: str = "",
    ) -> None:
        """Read these weights, one at a time, into the type and onto the device that they will have.

        A tensor that is so already is used uncopied, and a shared weight needs one of its names.
        On the device "meta", the parameters are not read but noted in `unread`.
        """
        entries, own = entries_of(weights), self.state_dict(keep_vars=True)
        _require_fit(entries, own, origin)
        narrow, is_meta = self._narrow_matrices(precision), str(device) == "meta"
        parts = {name: self.get_submodule(name.rpartition(".")[0]) for name in own}
        names: Dict[int, List[str]] = {}
        for name, old in own.items():
            names.setdefault(id(old), []).append(name)
        for name, entry in entries.items():
            old = own[name]
            if id(old) in narrow and precision == "int8":
                layer = LazyIntegers.rounding(entry).layer().to(device).train(self.training)
                layer.bias, (*path, attribute, _) = parts[name].bias, name.split(".")
                parts[f"{name.rpartition('.')[0]}.bias"] = layer
                setattr(self.get_submodule(".".join(path)), attribute, layer)
                continue
            entry = entry.to(torch.bfloat16) if id(old) in narrow else entry
            if not isinstance(old, nn.Parameter):
                new = entry.read(device=None if is_meta else device)
            else:
                trains = old.requires_grad and id(old) not in narrow
                new = nn.Parameter(self._values_of(name, entry, device), trains)
            for alias in names[id(old)]:
                setattr(parts[alias], alias.rpartition(".")[2], new)
        if precision == "int8":
            release_freed_memory()

    def _values_of(self, name: str, entry: LazyTensor, device: Any) -> Tensor:
        if str(device) != "meta":
            return entry.read(device=device)
        self.unread[name] = entry
        return torch.empty(entry.shape, dtype=entry.dtype, device=device)

    def _narrow_matrices(self, precision: str) -> Set[int]:
        """The ids of the weights that are held in `precision`.

        A user's own attention may read its weights as well as call them, so those stay float32.
        """
        if precision == "float32":
            return set()
        layers: List[Any] = [
            layer
            for part in (*self.encoder.blocks.modules(), *self.decoder.blocks.modules())
            for layer in part.children()
            if type(layer) is Linear and type(part).__module__.startswith("allennlp_t5heads.")
        ]
        if precision == "bfloat16":
            layers += [self.token_embeddings, self.encoder.token_embeddings, self.lm_head]
        return {id(layer.weight) for layer in layers}

    @property
    def held_precision(self) -> str:
        """The form in which the blocks hold their matrices."""
        layer = self.encoder.blocks[0].layer[-1].ff_proj.wo
        if isinstance(layer, IntegerLinear):
            return "int8"
        return "bfloat16" if layer.weight.dtype == torch.bfloat16 else "float32"

    def resize_token_embeddings(self, new_size: int) -> None:
        """Cut or extend the vocabulary. Tied weights stay tied."""
        self.geometry = self.geometry.replace(vocab_size=new_size)

        def resized(weight: Tensor) -> nn.Parameter:
            return nn.Parameter(with_rows(weight.detach(), new_size), weight.requires_grad)

        for table in dict.fromkeys([self.token_embeddings, self.encoder.token_embeddings]):
            table.weight, table.num_embeddings = resized(table.weight), new_size
        tied = self.geometry.tie_word_embeddings
        self.lm_head.weight = self.token_embeddings.weight if tied else resized(self.lm_head.weight)
        self.lm_head.out_features = new_size

    @property
    def is_precomputed(self) -> bool:
        choices = (self.geometry.encoder_attention, self.geometry.decoder_attention)
        return any(choice.get("precomputed") for choice in choices)

    @torch.no_grad()
    def precompute(self) -> None:
        """Replace aPosNet's and rPosNet's queries and keys by tables of their energies."""
        tensors, changes = dict(self.state_dict()), {}
        for name, stack in (("encoder", self.encoder), ("decoder", self.decoder)):
            attentions = [block.self_attention for block in stack.blocks]
            if not isinstance(attentions[0], PosNetAttention):
                continue
            key = f"{name}_attention"
            changes[key] = {**getattr(self.geometry, key), "precomputed": True}
            if not attentions[0].precomputed:
                vectors = stack.positions.vectors(self.geometry.max_positions, self.lm_head.weight)
                for index, attention in enumerate(attentions):
                    table = f"{name}.blocks.{index}.layer.0.self_attention.stored_energies"
                    tensors[table] = attention.energy_table(vectors)
        if not changes:
            raise InputError(
                "Only aposnet and rposnet have energies that can be precomputed. This model has "
                f"{self.geometry.encoder_attention['type']} in its encoder and "
                f"{self.geometry.decoder_attention['type']} in its decoder."
            )
        self.build(self.geometry.replace(**changes), initialize=False)
        self.adopt_weights({name: tensors[name] for name in self.state_dict()})
        self.train(self.training)
