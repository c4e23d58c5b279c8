"""Our defaults for AllenNLP's `BeamSearch`, and the 2017 paper's length penalty."""

import copy
from typing import Any, Dict, Optional

from allennlp.common import Params
from allennlp.data import Vocabulary
from allennlp.nn.beam_search import BeamSearch, FinalSequenceScorer
from torch import Tensor

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

BEAM_SIZE = 4
MAX_STEPS = 256
_PER_TOKEN = "length-normalized-sequence-log-prob"


@FinalSequenceScorer.register("gnmt")
class GnmtScorer(FinalSequenceScorer):
    """log P / ((5 + length) / 6) ** alpha, where the length includes the end token."""

    def __init__(self, alpha: float = 0.6) -> None:
        super().__init__()
        self.alpha = alpha

    def score(self, predictions: Tensor, log_probabilities: Tensor, end_index: int) -> Tensor:
        is_end = predictions == end_index
        lengths = (~is_end).sum(2) + is_end.any(2)
        return log_probabilities / ((5 + lengths) / 6) ** self.alpha


def build_beam_search(
    keys: Optional[Dict[str, Any]], module: EncoderDecoder, vocab: Vocabulary
) -> BeamSearch:
    """The config's `beam_search` block, over our defaults."""
    settings = {
        "beam_size": BEAM_SIZE,
        "max_steps": min(MAX_STEPS, module.decoder.positions.limit or MAX_STEPS),
        "final_sequence_scorer": {"type": _PER_TOKEN},
        **copy.deepcopy(keys or {}),
    }
    params = Params(settings, history="model.beam_search.")
    try:
        search = BeamSearch.from_params(params, end_index=module.geometry.eos_token_id, vocab=vocab)
    except (TypeError, ValueError) as error:
        raise InputError(f"beam_search: {error}.") from error
    return _fitting(search, module)


def adjusted(
    search: BeamSearch, module: EncoderDecoder, beam_size: Optional[int], max_steps: Optional[int]
) -> BeamSearch:
    """A copy of `search` with the settings that are not None."""
    search = copy.copy(search)
    for name, value in (("beam_size", beam_size), ("max_steps", max_steps)):
        if value is not None and value < 1:
            raise InputError(f"{name} is {value}, but must be at least 1.")
    if beam_size is not None:
        if search.per_node_beam_size == search.beam_size:
            search.per_node_beam_size = beam_size
        search.beam_size = beam_size
    if max_steps is not None:
        search.max_steps = max_steps
    return _fitting(search, module)


def _fitting(search: BeamSearch, module: EncoderDecoder) -> BeamSearch:
    if search.beam_size > module.geometry.vocab_size:
        raise InputError(
            f"beam_size is {search.beam_size}, but the vocabulary has only "
            f"{module.geometry.vocab_size} tokens. Lower it."
        )
    limit = module.decoder.positions.limit
    if limit is not None and search.max_steps > limit:
        raise InputError(
            f"beam_search.max_steps is {search.max_steps}, but the decoder has a table of {limit} "
            f"positions. Lower max_steps to {limit}, or train with a larger module.max_positions."
        )
    return search
