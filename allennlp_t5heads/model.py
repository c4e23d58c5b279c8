"""The `t5heads` model: what AllenNLP's trainer, evaluator and archives talk to."""

import dataclasses
import inspect
import math
import os
from typing import Any, Callable, Dict, List, Optional, Sequence, Union

import torch
from allennlp.common import Params
from allennlp.data import TextFieldTensors, Vocabulary
from allennlp.models import Model
from allennlp.nn.checkpoint import CheckpointWrapper
from allennlp.nn.util import get_token_ids_from_text_field_tensors
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.decoding.jobs import Output, Request
from allennlp_t5heads.decoding.notices import OutputNotices
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.sampling import Seeds
from allennlp_t5heads.decoding.scheduler import Scheduler
from allennlp_t5heads.decoding.settings import SearchSettings
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import IdLists, Tokens
from allennlp_t5heads.layers.precision import check_precision
from allennlp_t5heads.metrics import RunningMean, TextMetrics
from allennlp_t5heads.training.adapters import Lora, save_only_what_trains
from allennlp_t5heads.training.disagreement import Disagreement
from allennlp_t5heads.training.objective import Losses, Objective, explain_bad_loss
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
        self.text_metrics = TextMetrics(names, bleu_tokenizer, rouge_stemming) if names else None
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
        self.search_settings = SearchSettings(beam_search, self.t5, vocab, self.generation_config)
        self.t5.beam_search = self.search_settings.allennlp_search
        self.notices = OutputNotices(frozenset() if keep_sentinels else self.tokenizer.sentinel_ids)
        self.optimizer_steps = 0  # Our trainer sets it; under another, it counts batches.
        self._seeds = Seeds()
        self._means = {name: RunningMean() for name in ("nll", "cross_entropy", "disagreement")}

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
            self._score({"predictions": target.ids[:0], "predicted_text": []}, target.rows([]), [])
            return output

        output.update(self._predict(source.unpadded(), metadata))
        if target is not None:
            self._score(output, target, metadata)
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
        steps, self.optimizer_steps = self.optimizer_steps, self.optimizer_steps + self.training
        return self.objective(self.t5, source, target, counts, steps)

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

    @property
    def options(self) -> SearchOptions:
        """The options of the `beam_search` block."""
        return self.search_settings.options

    def search_options(self, **given: Any) -> SearchOptions:
        """The options of the `beam_search` block, under those `given`."""
        return self.search_settings.under(given)

    def scheduler(self, slots: int) -> Scheduler:
        return Scheduler(self.t5, self.tokenizer, self.precision, slots)

    def search(
        self,
        requests: Sequence[Request],
        on_progress: Optional[Callable[[int], object]] = None,
        seeds: Optional[Seeds] = None,
    ) -> List[List[Output]]:
        """Each request's outputs, best first."""
        slots = max((request.options.batch_size for request in requests), default=1)
        return self.scheduler(slots).run(requests, on_progress, seeds)

    def _predict(self, sources: IdLists, metadata: Metadata) -> Dict[str, Any]:
        """A batch's outputs, by choosing among the labels of a row that has some, or by search."""
        options = self.search_options(batch_size=self.search_settings.batch_size or len(sources))
        requests = [
            _request(*row, options)._replace(keep_sentinels=self.keep_sentinels)
            for row in zip(sources, metadata)
        ]
        ranked = self.search(requests, seeds=self._seeds)
        self.notices.observe(ranked, options)
        result = self._as_batch([outputs[0] for outputs in ranked])
        if any(request.ranks_all for request in requests):
            result["label_probabilities"] = [
                probabilities(outputs, request.options.choices or ()) if request.ranks_all else None
                for request, outputs in zip(requests, ranked)
            ]
        if options.n_best > 1:
            result["n_best"] = [[out._asdict() for out in row[: options.n_best]] for row in ranked]
        return result

    def _as_batch(self, outputs: Sequence[Output]) -> Dict[str, Any]:
        rows, device = [torch.tensor(output.tokens) for output in outputs], self.t5.device
        return {
            "predictions": pad_sequence(rows, True, padding_value=self.t5.eos_token_id).to(device),
            "predicted_log_probs": torch.tensor([out.score for out in outputs], device=device),
            "truncated": torch.tensor([out.truncated for out in outputs], device=device),
            "predicted_text": [out.text for out in outputs],
        }

    def texts(self, token_ids: Sequence[Sequence[int]]) -> List[str]:
        return self.tokenizer.decode(token_ids, self.keep_sentinels)

    def _validates_by_search(self) -> bool:
        return self.text_metrics is not None

    def _score(self, output: Dict[str, Any], target: Tokens, metadata: Metadata) -> None:
        assert self.text_metrics is not None
        if all("references" in about for about in metadata):
            references = [about["references"] for about in metadata]
        else:  # The stock reader keeps only token ids.
            references = [[text] for text in self.texts(target.unpadded())]
        parts = [about.get("part") for about in metadata]
        self.text_metrics(output["predicted_text"], references, parts)

    def make_output_human_readable(self, output_dict: Dict[str, Any]) -> Dict[str, Any]:
        if "predictions" in output_dict and "predicted_text" not in output_dict:
            output_dict["predicted_text"] = self.texts(output_dict["predictions"].tolist())
        return output_dict

    def get_metrics(self, reset: bool = False) -> Dict[str, float]:
        means = {name: mean.get(reset) for name, mean in self._means.items()}
        metrics = {name: value for name, value in means.items() if value is not None}
        if "nll" in metrics:
            metrics["perplexity"] = math.exp(min(metrics.pop("nll"), _LARGEST_EXPONENT))
        if self.text_metrics is not None and not self.training:
            metrics.update(self.text_metrics.get_metric(reset))
        if reset:
            self.notices.report()
            self._seeds = Seeds()  # so that each validation draws the same numbers
        return metrics


def probabilities(outputs: Sequence[Output], labels: Sequence[str]) -> Dict[str, float]:
    shares = torch.tensor([output.score for output in outputs], dtype=torch.float64).softmax(0)
    found = dict(zip((output.text for output in outputs), shares.tolist()))
    return {label: found.get(label, 0.0) for label in labels}


def _request(source: Sequence[int], about: Dict[str, Any], options: SearchOptions) -> Request:
    choices = about.get("choices") or options.choices or about.get("labels") or None
    prefix = about.get("target_prefix") or options.target_prefixes
    options = dataclasses.replace(options, choices=choices, target_prefixes=prefix)
    needs_search = any(about.get(key) for key in ("blank", "choices", "target_prefix"))
    ranks_all = bool(about.get("labels")) and not needs_search
    return Request([] if about.get("blank") else source, options, ranks_all=ranks_all)
