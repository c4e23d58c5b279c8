"""The `t5heads` model: what AllenNLP's trainer, evaluator and archives talk to."""

import inspect
import os
from typing import Any, Callable, Dict, List, Optional, Sequence, Union

import torch
from allennlp.common import Params
from allennlp.common.util import is_distributed
from allennlp.data import TextFieldTensors, Vocabulary
from allennlp.models import Model
from allennlp.nn.checkpoint import CheckpointWrapper
from allennlp.nn.util import get_token_ids_from_text_field_tensors
from torch.nn.utils.rnn import pad_sequence

from allennlp_t5heads.answers import FIELDS, Answer, Question, answers, questions
from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.data.pairs import Prompt
from allennlp_t5heads.decoding.jobs import Output, Request
from allennlp_t5heads.decoding.notices import OutputNotices
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.sampling import Seeds
from allennlp_t5heads.decoding.scheduler import Scheduler
from allennlp_t5heads.decoding.settings import SearchSettings
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import LONG_TEXT, Tokens
from allennlp_t5heads.layers.precision import check_precision
from allennlp_t5heads.metrics import Example, RunningMean, Scorer, perplexity_of
from allennlp_t5heads.training.adapters import Lora, save_only_what_trains
from allennlp_t5heads.training.disagreement import Disagreement
from allennlp_t5heads.training.lockstep import wait_for_all_searches
from allennlp_t5heads.training.objective import Losses, Objective, explain_bad_loss
from allennlp_t5heads.training.scheduled_sampling import ScheduledSampling

Metadata = List[Dict[str, Any]]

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
        bleu_tokenizer: Optional[str] = None,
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
        predicts_on: Optional[torch.device] = None,
        **kwargs: Any,
    ) -> None:
        """Two of these are no config keys. Loading passes the trained weights' file in
        `saved_weights`, and in `predicts_on` the device of a model that will never train."""
        unknown = sorted(set(kwargs) - set(inspect.signature(Model.__init__).parameters))
        if unknown:  # AllenNLP hands them to a constructor that takes **kwargs.
            raise InputError(f"model.{unknown[0]} is not a key. docs/configuration.md lists them.")
        super().__init__(vocab, **kwargs)
        check_precision(precision)
        self.model_name = model_name
        self.precision = precision
        self.keep_sentinels = keep_sentinels
        names = ["bleu", "chrf"] if metrics is None else metrics
        self.scorer = Scorer(names, bleu_tokenizer, rouge_stemming)
        if self.serialization_dir and not saved_weights:  # Only a run is sure to need scores.
            self.scorer.check()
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
            precision,
            predicts_on,
            on_meta=getattr(self.ddp_accelerator, "fills_weights", False),
        )
        if lora is not None:
            save_only_what_trains(self)
        self.generation_config = self.t5.generation_config
        self.objective = objective
        if disagreement is not None:
            disagreement.check_suits(self.t5)
        self.t5.wrap_blocks(checkpoint_wrapper, self.ddp_accelerator)
        self.search_settings = SearchSettings(
            beam_search, self.t5, vocab, self.generation_config, str(model_name)
        )
        self.t5.beam_search = self.search_settings.allennlp_search
        self.optimizer_steps = 0  # Our trainer sets it; under another, it counts batches.
        self.notices = OutputNotices(self.tokenizer.sentinel_ids)
        self._seeds = Seeds()
        self._means = {name: RunningMean() for name in ("nll", "cross_entropy", "disagreement")}

    @classmethod
    def _load(
        cls,
        config: Params,
        serialization_dir: Union[str, os.PathLike],
        weights_file: Union[str, os.PathLike, None] = None,
        cuda_device: int = -1,
        predicts_on: Optional[torch.device] = None,
    ) -> Model:
        """Build the model around its trained weights, instead of loading them over others."""
        model = Model.from_params(
            config["model"],
            vocab=Vocabulary.from_files(os.path.join(serialization_dir, "vocabulary")),
            serialization_dir=str(serialization_dir),
            saved_weights=str(weights_file or os.path.join(serialization_dir, "best.th")),
            predicts_on=predicts_on,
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

        if self.training:
            self._refuse_what_cannot_train(target)
        prompts = list(map(Prompt, source.unpadded(), metadata)) if not self.training else []
        if target is None:
            return self._as_batch(self._predict(prompts, ranks_labels=True))
        losses = self._counted_losses(source, target, counts=bool(real))
        if self.training:
            return {"loss": losses.total}
        found = self._predict(prompts) if real and self.scorer.needs_predictions else []
        wait_for_all_searches(self.t5)
        output = self._as_batch(found) if found else {}
        if real:
            self.scorer.add(self._examples(prompts, target, losses, found))
        self._score_ids(output, target)
        return {"loss": losses.total, **output}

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

    def _counted_losses(self, source: Tokens, target: Tokens, counts: bool) -> Losses:
        is_long = max(source.ids.size(1), target.ids.size(1)) > LONG_TEXT
        if is_long and not (self.training or self.objective.label_smoothing or is_distributed()):
            losses = self._losses_by_search(source, target)
        else:
            losses = self.losses(source, target, counts)
        if not losses.total.isfinite():
            raise explain_bad_loss(self.t5, losses.total.item())
        if counts:
            tokens = int(target.mask.sum())
            self._means["nll"].add(losses.surprisals.cpu().double().sum().item(), tokens)
            if losses.disagreement is not None:
                self._means["cross_entropy"].add(losses.cross_entropy.item(), 1)
                self._means["disagreement"].add(losses.disagreement.item(), 1)
        return losses

    def _losses_by_search(self, source: Tokens, target: Tokens) -> Losses:
        """The modules' memory grows with the square of a length, and the engine's does not."""
        rows = zip(source.unpadded(), target.unpadded())
        found = self.search([Request(ids, target=target_ids) for ids, target_ids in rows])
        log_probs = [torch.tensor(output.token_log_probs) for (output,) in found]
        surprisals = -pad_sequence(log_probs, batch_first=True).to(target.ids.device)
        mean = surprisals.sum() / target.mask.sum()
        return Losses(mean, mean, None, surprisals)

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

    def answer(
        self,
        asked: Sequence[Question],
        on_progress: Optional[Callable[[int], object]] = None,
        seeds: Optional[Seeds] = None,
    ) -> List[Answer]:
        """`on_progress` hears how many questions' worth of requests have finished."""
        done, total = 0, sum(len(question.requests) for question in asked)

        def advance(count: int) -> None:
            nonlocal done
            before, done = done * len(asked) // total, done + count
            if on_progress is not None:
                on_progress(done * len(asked) // total - before)

        found = answers(asked, lambda requests: self.search(requests, advance, seeds))
        if asked and asked[0].requests[0].target is None:
            self.notices.observe([each.outputs for each in found], asked[0].requests[0].options)
        return found

    def _predict(self, prompts: List[Prompt], ranks_labels: bool = False) -> List[Answer]:
        options = self.search_options(batch_size=self.search_settings.batch_size or len(prompts))
        asked = self.questions(prompts, options, ranks_labels)
        return self.answer(asked, seeds=self._seeds)

    def questions(
        self, prompts: Sequence[Prompt], options: SearchOptions, ranks_labels: bool = False
    ) -> List[Question]:
        if self.keep_sentinels:
            prompts = [Prompt(ids, {**about, "keep_sentinels": True}) for ids, about in prompts]
        return questions(prompts, options, ranks_labels)

    def _as_batch(self, found: Sequence[Answer]) -> Dict[str, Any]:
        rows, device = [answer.fields() for answer in found], self.t5.device
        batch: Dict[str, Any] = {
            key: [row[key] for row in rows]
            for key in FIELDS
            if any(row[key] is not None for row in rows)
        }
        tokens = list(map(torch.tensor, batch["predictions"]))
        batch["predictions"] = pad_sequence(tokens, True, self.t5.eos_token_id).to(device)
        if any(self.t5.eos_token_id in row["predictions"][:-1] for row in rows):
            batch["prediction_lengths"] = list(map(len, tokens))  # Each sentence has an end token.
        for key, dtype in ("predicted_log_probs", torch.float64), ("truncated", torch.bool):
            batch[key] = torch.tensor(batch[key], dtype=dtype)  # Not every device has float64.
        return batch

    def texts(self, token_ids: Sequence[Sequence[int]]) -> List[str]:
        return self.tokenizer.decode(token_ids, self.keep_sentinels)

    def _examples(
        self, prompts: List[Prompt], target: Tokens, losses: Losses, found: List[Answer]
    ) -> List[Example]:
        log_probs = (-losses.surprisals.cpu().double().sum(1)).tolist()
        examples = []
        for row, ((source_ids, about), target_ids) in enumerate(zip(prompts, target.unpadded())):
            if "references" not in about:  # The stock reader keeps only token ids.
                source, reference = self.texts([source_ids, target_ids])
                about = {"source": source, "references": [reference]}
            examples.append(
                Example(
                    about.get("source", ""),
                    about["references"],
                    found[row].outputs[0].text if found else "",
                    log_probs[row],
                    len(target_ids),
                    about.get("part"),
                    {**about, "predicted_label": found[row].label if found else None},
                )
            )
        return examples

    def _score_ids(self, output: Dict[str, Any], target: Tokens) -> None:
        """For the stock model's metrics. A batch of fillers has no `output`."""

    def make_output_human_readable(self, output_dict: Dict[str, Any]) -> Dict[str, Any]:
        if "predictions" in output_dict and "predicted_text" not in output_dict:
            output_dict["predicted_text"] = self.texts(output_dict["predictions"].tolist())
        return output_dict

    def get_metrics(self, reset: bool = False) -> Dict[str, float]:
        means = {name: mean.get(reset) for name, mean in self._means.items()}
        metrics = {name: value for name, value in means.items() if value is not None}
        if "nll" in metrics:
            metrics["perplexity"] = perplexity_of(metrics.pop("nll"))
        if not self.training:
            metrics.update(self.scorer.get_metric(reset))
        if reset:
            self.notices.report()
            self._seeds = Seeds()  # so that each validation draws the same numbers
        return metrics
