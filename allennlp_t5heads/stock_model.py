"""allennlp-models' `t5`, with its arguments, defaults, outputs and metrics, on our layers."""

from os import PathLike
from typing import Any, Dict, Optional, Sequence, Union

from allennlp.common import Lazy
from allennlp.data import Vocabulary
from allennlp.models import Model
from allennlp.nn.beam_search import BeamSearch
from allennlp.nn.checkpoint import CheckpointWrapper
from allennlp.training.metrics import BLEU, ROUGE

from allennlp_t5heads import compat
from allennlp_t5heads.answers import Answer
from allennlp_t5heads.decoding.settings import with_parts_of
from allennlp_t5heads.layers.batches import Tokens
from allennlp_t5heads.model import T5HeadsModel

compat.import_stock_t5()

_STOCK_SEARCH: Lazy[BeamSearch] = Lazy(BeamSearch, beam_size=3, max_steps=50)


@Model.register("t5", exist_ok=True)
class StockT5Model(T5HeadsModel):
    """Its BLEU and ROUGE are AllenNLP's: between 0 and 1, and on token ids."""

    default_predictor = "seq2seq"

    def __init__(
        self,
        vocab: Vocabulary,
        model_name: str,
        beam_search: Lazy[BeamSearch] = _STOCK_SEARCH,
        checkpoint_wrapper: Optional[CheckpointWrapper] = None,
        weights_path: Optional[Union[str, PathLike]] = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("metrics", [])
        super().__init__(
            vocab,
            model_name,
            checkpoint_wrapper=checkpoint_wrapper,
            weights_path=None if weights_path is None else str(weights_path),
            **kwargs,
        )
        self.t5.beam_search = beam_search.construct(end_index=self.t5.eos_token_id, vocab=vocab)
        self.search_settings.options = with_parts_of(self.t5.beam_search)
        markers = {self.t5.pad_token_id, self.t5.decoder_start_token_id, self.t5.eos_token_id}
        self._id_metrics = [ROUGE(exclude_indices=markers), BLEU(exclude_indices=markers)]
        self.scorer.needs_predictions = True

    def _as_batch(self, found: Sequence[Answer]) -> Dict[str, Any]:
        batch = super()._as_batch(found)
        del batch["truncated"], batch["source_truncated"], batch["problems"]
        return batch

    def _score_ids(self, output: Dict[str, Any], target: Tokens) -> None:
        # AllenNLP's metrics expect every rank to call them for every batch.
        targets = target.ids if output else target.ids[:0]
        for metric in self._id_metrics:
            metric(output.get("predictions", targets), targets)

    def get_metrics(self, reset: bool = False) -> Dict[str, float]:
        metrics = super().get_metrics(reset)
        metrics.pop("perplexity", None)
        if not self.training:
            for metric in self._id_metrics:
                metrics.update(metric.get_metric(reset))
        return metrics
