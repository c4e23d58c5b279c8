"""The `t5heads` model: what AllenNLP's trainer, evaluator and archives talk to."""

import inspect
import math
import os
from typing import Any, Callable, Dict, List, Optional, Sequence, Union

import torch
from allennlp.common import Params
from allennlp.data import TextFieldTensors, Vocabulary
from allennlp.models import Model
from allennlp.nn.beam_search import BeamSearch
from allennlp.nn.checkpoint import CheckpointWrapper
from allennlp.nn.util import get_token_ids_from_text_field_tensors
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.decoding.beams import Hypothesis
from allennlp_t5heads.decoding.notices import OutputNotices
from allennlp_t5heads.decoding.precision import check_precision, warn_if_slow
from allennlp_t5heads.decoding.searcher import Searcher
from allennlp_t5heads.decoding.settings import build_beam_search
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.metrics import RunningMean, TextMetrics
from allennlp_t5heads.training.adapters import Lora, save_only_what_trains
from allennlp_t5heads.training.disagreement import Disagreement
from allennlp_t5heads.training.objective import Losses, Objective, Tokens, explain_bad_loss
from allennlp_t5heads.training.scheduled_sampling import ScheduledSampling

Metadata = List[Dict[str, Any]]

_LARGEST_EXPONENT = 700  # that a float64 can take
_ALIGN = "Give dataset_reader.model_name and model.model_name the same checkpoint."


@Model.register("t5heads")
class T5HeadsModel(Model):
    """Any T5-family checkpoint, or a model from scratch. docs/configuration.md lists the keys."""

    default_predictor = "t5heads"

    def __init__(
        self,
        vocab: Vocabulary,
        model_name: str,
        load_weights: bool = True,
        module: Optional[Dict[str, Any]] = None,
        beam_search: Optional[Dict[str, Any]] = None,
        metrics: Optional[List[str]] = None,
        bleu_tokenizer: str = "13a",
        keep_sentinels: bool = False,
        precision: str = "float32",
        label_smoothing: float = 0.0,
        disagreement: Optional[Disagreement] = None,
        scheduled_sampling: Optional[ScheduledSampling] = None,
        checkpoint_wrapper: Optional[CheckpointWrapper] = None,
        weights_path: Optional[str] = None,
        saved_weights: Optional[str] = None,
        rouge_stemming: bool = False,
        lora: Optional[Lora] = None,
        **kwargs: Any,
    ) -> None:
        """`saved_weights` is not a config key: `load` passes the trained weights' file in it."""
        unknown = sorted(set(kwargs) - set(inspect.signature(Model.__init__).parameters))
        if unknown:  # AllenNLP hands them to a constructor that takes **kwargs.
            raise InputError(f"model.{unknown[0]} is not a key. docs/configuration.md lists them.")
        super().__init__(vocab, **kwargs)
        check_precision(precision)
        self.model_name = model_name
        self.precision = precision
        self.keep_sentinels = keep_sentinels
        names = ["bleu", "chrf"] if metrics is None else metrics
        self._text_metrics = TextMetrics(names, bleu_tokenizer, rouge_stemming) if names else None
        objective = Objective(precision, label_smoothing, disagreement, scheduled_sampling)
        lora = None if saved_weights else lora
        self.t5, self.tokenizer = assemble(
            model_name,
            module,
            load_weights,
            weights_path,
            self.serialization_dir,
            saved_weights,
            lora,
        )
        if lora is not None:
            save_only_what_trains(self)
        self.generation_config = self.t5.generation_config
        self.objective = objective
        if disagreement is not None:
            disagreement.check_suits(self.t5)
        self.t5.wrap_blocks(checkpoint_wrapper, self.ddp_accelerator)
        self.t5.beam_search = build_beam_search(beam_search, self.t5, vocab)
        self.notices = OutputNotices(frozenset() if keep_sentinels else self.tokenizer.sentinel_ids)
        self._means = {name: RunningMean() for name in ("nll", "cross_entropy", "disagreement")}
        self._searcher: Optional[Searcher] = None
        self._has_checked_speed = False

    @classmethod
    def _load(
        cls,
        config: Params,
        serialization_dir: Union[str, os.PathLike],
        weights_file: Union[str, os.PathLike, None] = None,
        cuda_device: int = -1,
    ) -> Model:
        """Build the model around its trained weights, instead of loading them over others."""
        model = Model.from_params(
            config["model"],
            vocab=Vocabulary.from_files(os.path.join(serialization_dir, "vocabulary")),
            serialization_dir=str(serialization_dir),
            saved_weights=str(weights_file or os.path.join(serialization_dir, "best.th")),
        )
        return model.cuda(cuda_device) if cuda_device >= 0 else model

    def _refuse_data_past_position_tables(self, metadata: Metadata) -> None:
        """At the first batch, since the reader knows the longest texts in all of the data."""
        for stack, length in zip(
            (self.t5.encoder, self.t5.decoder), metadata[0].get("longest", ())
        ):
            stack.check_length(length)

    def train(self, mode: bool = True) -> "T5HeadsModel":
        if mode:
            self._searcher = None  # Its packed weights are about to go stale.
        return super().train(mode)

    def __getstate__(self) -> Dict[str, Any]:
        return {**self.__dict__, "_searcher": None}  # Packed weights cannot be copied.

    def forward(  # type: ignore[override]
        self,
        source_tokens: TextFieldTensors,
        target_tokens: Optional[TextFieldTensors] = None,
        metadata: Optional[Metadata] = None,
        **other_fields: Any,  # such as the `interleaving` reader adds
    ) -> Dict[str, Any]:
        source = self._read_tokens(source_tokens, metadata)
        target = None if target_tokens is None else self._read_tokens(target_tokens, metadata)
        metadata = metadata or [{} for _ in source.ids]
        self._refuse_data_past_position_tables(metadata)
        real = [row for row, about in enumerate(metadata) if not about.get("filler")]
        if 0 < len(real) < len(metadata):
            source = source.rows(real)
            target = None if target is None else target.rows(real)
            metadata = [metadata[row] for row in real]

        output: Dict[str, Any] = {}
        if self.training:
            self._refuse_what_cannot_train(target)
        if target is not None:
            output["loss"] = self._loss(source, target, counts=bool(real))
        if self.training or (target is not None and not self._validates_by_search()):
            return output
        if target is not None and not real:
            # AllenNLP's own metrics expect every rank to call them for every batch.
            self._score(target.ids[:0], target.rows([]), [])
            return output

        blank = [about.get("blank", False) for about in metadata]
        hypotheses = self.search(
            [[] if is_blank else ids for ids, is_blank in zip(source.unpadded(), blank)]
        )
        output.update(self._as_tensors(hypotheses))
        if target is not None:
            self._score(output["predictions"], target, metadata)
        return output

    def _read_tokens(self, field: TextFieldTensors, metadata: Optional[Metadata]) -> Tokens:
        ids = get_token_ids_from_text_field_tensors(field)
        mask = next(iter(field.values())).get("mask")
        if metadata and "tokenizer" in metadata[0]:
            self.check_tokenizer(metadata[0]["tokenizer"])
        if ids.max() >= self.t5.geometry.vocab_size:
            raise InputError(f"The data has token id {ids.max()}, which the model lacks. {_ALIGN}")
        return Tokens(ids, ids != self.t5.pad_token_id if mask is None else mask.bool())

    def check_tokenizer(self, fingerprint: str) -> None:
        if fingerprint != self.tokenizer.fingerprint:
            raise InputError(f"The reader's tokenizer is not the model's. {_ALIGN}")

    def _refuse_what_cannot_train(self, target: Optional[Tokens]) -> None:
        self.t5.refuse_training_if_precomputed()
        if target is None:
            raise InputError("Training needs a target for each source, and this batch has none.")
        if self.precision == "int8":
            raise InputError(
                'precision "int8" is for prediction. Train in "float32" or "bfloat16", then '
                'predict with -o \'{"model.precision": "int8"}\'.'
            )

    def losses(self, source: Tokens, target: Tokens, counts: bool = True) -> Losses:
        self._check_speed_once()
        return self.objective(self.t5, source, target, counts)

    def _loss(self, source: Tokens, target: Tokens, counts: bool) -> Tensor:
        losses = self.losses(source, target, counts)
        if not losses.total.isfinite():
            raise explain_bad_loss(self.t5, losses.total.item())
        if counts:
            tokens = int(target.mask.sum())
            self._means["nll"].add(losses.surprisals.sum(dtype=torch.float64).item(), tokens)
            if losses.disagreement is not None:
                self._means["cross_entropy"].add(losses.cross_entropy.item(), 1)
                self._means["disagreement"].add(losses.disagreement.item(), 1)
        return losses.total

    def search(
        self,
        sources: Sequence[Sequence[int]],
        beam_search: Optional[BeamSearch] = None,
        batch_size: Optional[int] = None,
        scored: bool = True,
        on_finished: Optional[Callable[[], object]] = None,
    ) -> List[Hypothesis]:
        """The best output for each source's ids. An empty source gets an empty output."""
        self._check_speed_once()
        if self._searcher is None:
            self._searcher = Searcher(self.t5, self.precision)
        beam_search = beam_search or self.t5.beam_search
        hypotheses = self._searcher.search(
            sources, beam_search, batch_size or max(len(sources), 1), scored, on_finished
        )
        self.notices.observe(hypotheses, beam_search.max_steps)
        return hypotheses

    def _check_speed_once(self) -> None:
        # Not in the constructor, where the model is not yet on its device.
        if not self._has_checked_speed:
            self._has_checked_speed = True
            warn_if_slow(self.precision, self.t5.lm_head.weight.device)

    def _as_tensors(self, hypotheses: Sequence[Hypothesis]) -> Dict[str, Tensor]:
        rows = [torch.tensor(hypothesis.tokens) for hypothesis in hypotheses]
        tensors = {
            "predictions": pad_sequence(rows, True, padding_value=self.t5.eos_token_id),
            "predicted_log_probs": torch.tensor([hypothesis.score for hypothesis in hypotheses]),
            "truncated": torch.tensor([hypothesis.truncated for hypothesis in hypotheses]),
        }
        return {key: tensor.to(self.t5.lm_head.weight.device) for key, tensor in tensors.items()}

    def texts(self, token_ids: Sequence[Sequence[int]]) -> List[str]:
        return self.tokenizer.decode(token_ids, self.keep_sentinels)

    def _validates_by_search(self) -> bool:
        return self._text_metrics is not None

    def _score(self, predictions: Tensor, target: Tokens, metadata: Metadata) -> None:
        assert self._text_metrics is not None
        if all("references" in about for about in metadata):
            references = [about["references"] for about in metadata]
        else:  # The stock reader keeps only token ids.
            references = [[text] for text in self.texts(target.unpadded())]
        parts = [about.get("part") for about in metadata]
        self._text_metrics(self.texts(predictions.tolist()), references, parts)

    def make_output_human_readable(self, output_dict: Dict[str, Any]) -> Dict[str, Any]:
        if "predictions" in output_dict:
            output_dict["predicted_text"] = self.texts(output_dict["predictions"].tolist())
        return output_dict

    def get_metrics(self, reset: bool = False) -> Dict[str, float]:
        means = {name: mean.get(reset) for name, mean in self._means.items()}
        metrics = {name: value for name, value in means.items() if value is not None}
        if "nll" in metrics:
            metrics["perplexity"] = math.exp(min(metrics.pop("nll"), _LARGEST_EXPONENT))
        if self._text_metrics is not None and not self.training:
            metrics.update(self._text_metrics.get_metric(reset))
        if reset:
            self.notices.report()
        return metrics
