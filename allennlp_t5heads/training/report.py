"""What a run shows: the model in a line, one progress bar, and a row of scores for each epoch."""

import datetime
import logging
import math
import random
import sys
import time
import unicodedata
from statistics import fmean
from typing import Any, Dict, List, Optional, Sequence

import torch
from allennlp.common.util import dump_metrics
from allennlp.data import TensorDict
from allennlp.nn.util import dist_reduce_sum, get_token_ids_from_text_field_tensors
from allennlp.training import GradientDescentTrainer, TrainerCallback
from allennlp.training.util import get_metrics, get_train_and_validation_metrics
from tqdm import tqdm

from allennlp_t5heads.training.curves import draw_curves
from allennlp_t5heads.training.run_folder import RunFolder

_EXAMPLE_CHARACTERS = 88
_SECONDS_BETWEEN_DRAWINGS = 30
_RECENT_STEPS = 20  # The bar shows the mean loss of this many.


def show(text: str) -> None:
    """Print a result above any progress bar, and keep it in out.log."""
    tqdm.write(text, sys.stdout)
    sys.stdout.flush()
    logging.getLogger("tqdm").info(text)  # In a run, this logger writes to out.log alone.


def rounded(name: str, score: float) -> str:
    # AllenNLP's own BLEU and ROUGE have upper-case names, and run from 0 to 1.
    digits = 3 if name.endswith("loss") or name.isupper() else 2
    return f"{score:.{digits}f}" if abs(score) < 1e5 else f"{score:.1e}"


@TrainerCallback.register("t5heads_report")
class Report(TrainerCallback):
    """Every run of our models has one. A config names it only to ask for more.

    `validate_first` scores the untrained model, `examples` is how many validation pairs to show
    with their predictions, and `curves` draws curves.png as the run goes.
    """

    def __init__(
        self,
        serialization_dir: str,
        validate_first: bool = False,
        examples: int = 0,
        curves: bool = False,
    ) -> None:
        super().__init__(serialization_dir)
        self._validates_first, self._example_count, self._draws = validate_first, examples, curves
        self._run = RunFolder(serialization_dir)
        self._losses: List[List[float]] = []  # for each epoch, of each step
        self._predictions_before: List[str] = []
        self._example_batch: Optional[TensorDict] = None
        self._columns: List[str] = []
        self._bar = tqdm(disable=True)
        self._row_began = self._drawn_at = time.monotonic()

    def state_dict(self) -> Dict[str, Any]:
        return {"losses": self._losses, "predictions_before": self._predictions_before}

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        self._losses = state_dict.get("losses", [])
        self._predictions_before = state_dict.get("predictions_before", [])

    def on_start(
        self, trainer: GradientDescentTrainer, is_primary: bool = True, **kwargs: Any
    ) -> None:
        super().on_start(trainer, is_primary, **kwargs)
        steps = _steps_per_epoch(trainer)
        epochs_done = trainer._start_after_epochs_completed
        batches_done = trainer._start_after_batches_in_epoch_completed
        if is_primary:
            show(_describe_run(trainer, steps))
            self._bar = tqdm(
                total=steps and steps * trainer._num_epochs,
                initial=(steps or 0) * epochs_done + batches_done,
                unit="step",
                leave=False,
                dynamic_ncols=True,
                disable=None,  # unless this is a terminal
            )
        self._row_began = time.monotonic()
        is_fresh = epochs_done == batches_done == 0
        if self._validates_first and is_fresh and trainer._validation_data_loader is not None:
            scores, examples = _validate(trainer), self._examples(trainer)
            if is_primary:
                dump_metrics(str(self._run.metrics_file(0)), scores)
                self._predictions_before = [row["prediction"] for row in examples]
                self._show_row("0", None, get_train_and_validation_metrics(scores)[1])
                self._bar.reset()  # Or its estimate of the time left would count this.

    def on_batch(
        self,
        trainer: GradientDescentTrainer,
        batch_inputs: List[TensorDict],
        batch_outputs: List[Dict[str, Any]],
        batch_metrics: Dict[str, Any],
        epoch: int,
        batch_number: int,
        is_training: bool,
        **kwargs: Any,
    ) -> None:
        if not is_training:
            self._bar.set_description_str(f"validating, batch {batch_number}")
            if self._example_count > 0 and self._example_batch is None:
                self._example_batch = _some_rows(batch_inputs[0], self._example_count)
            return
        losses = self._losses_of(epoch)
        losses.append(batch_metrics["batch_loss"])
        recent = fmean(losses[-_RECENT_STEPS:])
        self._bar.set_description_str(f"epoch {epoch + 1}, loss {recent:.3f}", refresh=False)
        self._bar.update()

    def on_epoch(
        self, trainer: GradientDescentTrainer, metrics: Dict[str, Any], epoch: int, **kwargs: Any
    ) -> None:
        if not trainer._primary:
            return
        is_first = epoch == trainer._start_after_epochs_completed
        if is_first and trainer._start_after_batches_in_epoch_completed and self._losses_of(epoch):
            # AllenNLP counts the batches that it skipped as having no loss.
            metrics["training_loss"] = fmean(self._losses_of(epoch))
            dump_metrics(str(self._run.metrics_file(epoch + 1)), metrics)
        training, validation = get_train_and_validation_metrics(metrics)
        validated = trainer._should_validate_this_epoch
        self._show_row(str(epoch + 1), training.get("loss"), validation if validated else {})
        if self._draws and time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
            draw_curves(self._run, self._losses)
            self._drawn_at = time.monotonic()

    def on_end(self, trainer: GradientDescentTrainer, metrics: Any = None, **kwargs: Any) -> None:
        self._bar.close()
        if metrics is None:
            return
        if self._draws and any(self._losses) and trainer._primary:
            draw_curves(self._run, self._losses)
        # The trainer has put the best epoch's weights back by now.
        for index, example in enumerate(self._examples(trainer)):
            texts = {
                "source": [example["source"]],
                "before": self._predictions_before[index : index + 1],
                "prediction": [example["prediction"]],
                "reference": example["references"][:1],
            }
            lines = [f"{label:>10}  {_one_line(text)}" for label in texts for text in texts[label]]
            show("\n" + "\n".join(lines))

    def _losses_of(self, epoch: int) -> List[float]:
        self._losses += [[] for _ in range(epoch + 1 - len(self._losses))]
        return self._losses[epoch]

    def _examples(self, trainer: GradientDescentTrainer) -> List[Dict[str, Any]]:
        """All processes search, as a sharded model needs them. The first shows its examples."""
        if self._example_batch is None:
            return []
        examples = _examples_in(trainer.model.eval(), self._example_batch)
        return examples if trainer._primary else []

    def _show_row(self, epoch: str, loss: Optional[float], scores: Dict[str, float]) -> None:
        seconds, self._row_began = time.monotonic() - self._row_began, time.monotonic()
        cells = {"epoch": epoch, "train loss": "-" if loss is None else rounded("loss", loss)}
        for name in sorted(scores, key=lambda name: name != "loss"):
            cells["dev loss" if name == "loss" else name] = rounded(name, scores[name])
        cells["time"] = str(datetime.timedelta(seconds=round(seconds)))
        if not set(cells) <= set(self._columns):
            self._columns = list(cells)
            show("\n" + self._align({name: name for name in cells}))
        show(self._align(cells))

    def _align(self, cells: Dict[str, str]) -> str:
        return "  ".join(cells.get(name, "-").rjust(max(len(name), 7)) for name in self._columns)


def _steps_per_epoch(trainer: GradientDescentTrainer) -> Optional[int]:
    try:
        return math.ceil(len(trainer.data_loader) / trainer._num_gradient_accumulation_steps)
    except TypeError:  # A streaming loader does not know its length.
        return None


def _describe_run(trainer: GradientDescentTrainer, steps: Optional[int]) -> str:
    model, geometry = trainer.model, trainer.model.t5.geometry
    total = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    size = f"{total:,} parameters" + (f" ({trained:,} train)" if trained < total else "")
    heads = f"{geometry.num_attention_heads} heads of {geometry.attention_head_size}"
    length = f"{trainer._num_epochs} epoch(s)" + (f" of {steps:,} steps" if steps else "")
    return (
        f"{model.model_name}: {size}, {heads} in a width of {geometry.hidden_size}.\n"
        f"Training for {length}, in {model.precision} on {trainer.cuda_device}."
    )


@torch.no_grad()
def _validate(trainer: GradientDescentTrainer) -> Dict[str, float]:
    order = random.getstate()  # Given back below, so that this leaves the shuffling as it was.
    loss, _, batches = trainer._validation_loss(0)
    random.setstate(order)
    loss, batches = dist_reduce_sum(loss), dist_reduce_sum(batches)
    scores = get_metrics(trainer.model, loss, None, None, None, batches, reset=True)
    return {f"validation_{name}": score for name, score in scores.items()}


@torch.no_grad()
def _examples_in(model: Any, batch: TensorDict) -> List[Dict[str, Any]]:
    output = model(source_tokens=batch["source_tokens"], metadata=batch.get("metadata"))
    return [
        {"source": about["source"], "prediction": text, "references": about["references"]}
        for about, text in zip(_metadata(model, batch), output["predicted_text"])
    ]


def _some_rows(batch: TensorDict, count: int) -> TensorDict:
    """Up to `count` rows, spread evenly over the batch."""
    size = len(get_token_ids_from_text_field_tensors(batch["source_tokens"]))
    return _select(batch, sorted({row * size // count for row in range(count)}))


def _select(value: Any, rows: Sequence[int]) -> Any:
    if isinstance(value, dict):
        return {key: _select(item, rows) for key, item in value.items()}
    return [value[row] for row in rows] if isinstance(value, list) else value[rows]


def _metadata(model: Any, batch: TensorDict) -> List[Dict[str, Any]]:
    metadata = batch.get("metadata") or [{}]
    if "source" in metadata[0]:
        return [about for about in metadata if not about.get("filler")]
    # AllenNLP's own readers keep only token ids.
    sources, targets = (
        model.texts(get_token_ids_from_text_field_tensors(batch[side]).tolist())
        for side in ("source_tokens", "target_tokens")
    )
    return [{"source": text, "references": [target]} for text, target in zip(sources, targets)]


def _one_line(text: str) -> str:
    """With line breaks and control characters escaped, since they would act on the terminal."""
    shown = text[:_EXAMPLE_CHARACTERS] + ("..." if len(text) > _EXAMPLE_CHARACTERS else "")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" else c for c in shown)
