"""An encoder or a decoder: blocks that run on real tokens only."""

from typing import Any, List, NamedTuple, Optional

from torch import Tensor, nn

from allennlp_t5heads.attention.site import Site
from allennlp_t5heads.compat import release_freed_memory
from allennlp_t5heads.compat.kernels import on_cpu
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.layers.dropout import dropout
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.layers.norms import build_norm
from allennlp_t5heads.layers.precision import widened
from allennlp_t5heads.modules.block import Block, add_penalties
from allennlp_t5heads.modules.positions import Positions


class StackOutput(NamedTuple):
    hidden: Tensor  # [tokens, D]
    layout: Layout
    penalty: Optional[Tensor] = None  # the sum of what a probe returned


class Stack(nn.Module):
    def __init__(
        self, geometry: Geometry, is_decoder: bool, embeddings: nn.Embedding, initialize: bool
    ) -> None:
        super().__init__()
        self.side = "target" if is_decoder else "source"
        self.dropout = geometry.dropout
        self.token_embeddings = embeddings
        depth = geometry.num_decoder_layers if is_decoder else geometry.num_encoder_layers
        blocks = [Block(geometry, is_decoder, index, initialize) for index in range(depth)]
        self.blocks: Any = nn.ModuleList(blocks)
        self.positions = Positions(geometry, blocks[0].self_attention)
        pre_norm = geometry.norm_position == "pre"
        self.final_layer_norm = build_norm(geometry) if pre_norm else nn.Identity()
        # T5 drops entries of a stack's output too; the 2017 paper does not.
        self.output_dropout = geometry.dropout if geometry.norm == "rms" else 0.0

    def check_length(self, length: int) -> None:
        limit = self.positions.limit
        if limit is not None and length > limit:
            raise InputError(
                f"A {self.side} of {length} tokens is longer than the model's table of {limit} "
                f"positions. Train with module.max_positions of {length} or more, or cut such "
                f"texts by setting dataset_reader.{self.side}_max_tokens to {limit}."
            )

    def forward(
        self,
        embedded: Tensor,
        site: Site,
        cross_site: Optional[Site] = None,
        source: Optional[Tensor] = None,
        trace: Optional[List[Tensor]] = None,
    ) -> StackOutput:
        """Run embedded tokens [tokens, D]. `trace` collects each block's input, and the output."""
        layout = site.queries
        positions = layout.pack(site.span.query_positions[:, 0, :, 0].expand(layout.mask.shape))
        if self.positions.limit is not None and len(positions):
            self.check_length(int(positions.max()) + 1)
        hidden, vectors = self.positions(widened(embedded), positions)
        hidden = dropout(hidden, self.dropout, self.training)
        if vectors is not None:
            vectors = dropout(vectors, self.dropout, self.training)
        bias = penalty = None
        for count, block in enumerate(self.blocks, start=1):
            if trace is not None:
                trace.append(hidden)
            hidden, own_bias, probed = block(hidden, source, bias, vectors, site, cross_site)
            bias = bias if own_bias is None else own_bias
            penalty = add_penalties(penalty, probed)
            # Between the activations that a deep stack keeps, holes come to take a third more.
            if count >= 16 and count % 8 == 0 and hidden.requires_grad and on_cpu(hidden):
                release_freed_memory()
        hidden = dropout(self.final_layer_norm(hidden), self.output_dropout, self.training)
        if trace is not None:
            trace.append(hidden)
        return StackOutput(hidden, layout, penalty)
