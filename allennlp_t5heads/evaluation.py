"""Models on a whole test set: what `allennlp evaluate` and `compare` share."""

from contextlib import contextmanager
from typing import Any, Dict, Iterator, List, Optional, Sequence, Tuple

import torch
from allennlp.common import Params
from allennlp.data import DataLoader
from allennlp.models.archival import Archive
from tqdm import tqdm

from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.metrics import Example, Scorer
from allennlp_t5heads.metrics.comparison import SAMPLES, SEED, Comparison, compare
from allennlp_t5heads.model import T5HeadsModel
from allennlp_t5heads.task import Task

_BATCH_SIZE = 32


def limited_as_asked(archive: Archive, overrides: Dict[str, Any]) -> Archive:
    """A saved model's reader forgets the run's `max_instances`. One in `overrides` still holds."""
    limits = {  # by "" or "parts.NAME"
        key.partition(".")[2].rpartition(".")[0]: limit
        for key, limit in Params(overrides).as_flat_dict().items()
        if key.endswith(".max_instances")
    }
    reader = archive.validation_dataset_reader
    if not isinstance(reader, T5HeadsReader):
        reader.max_instances = limits.get("")
        return archive
    reader = reader.limited_to(limits.get(""))
    parts = reader.keys["parts"] or {}
    for name, own in parts.items():
        own["max_instances"] = limits.get(f"parts.{name}", limits.get(""))
    return archive._replace(validation_dataset_reader=reader.updated(parts=parts or None))


def whole_loader(
    archive: Archive,
    data_path: Any,
    batch_size: Optional[int] = None,
    overrides: Optional[Dict[str, Any]] = None,
) -> DataLoader:
    """Every row, in the file's order, unless the user's `overrides` set keys of the loader.

    The run's own keys may shuffle rows or leave some out, so only its batch size is kept.
    """
    config = archive.config.duplicate().params
    name = "validation_data_loader" if config.get("validation_data_loader") else "data_loader"
    stored = config.get(name) or {}
    given = [key.split(".") for key in Params(overrides or {}).as_flat_dict()]
    keys = {key: stored[key] for key in stored if any([name, key] == path[:2] for path in given)}
    if batch_size or not keys.get("batch_sampler"):
        sampler = stored.get("batch_sampler")
        own_size = (sampler if isinstance(sampler, dict) else stored).get("batch_size")
        keys.update(batch_size=batch_size or own_size or _BATCH_SIZE, batch_sampler=None)
    reader = archive.validation_dataset_reader
    loader = DataLoader.from_params(Params(keys), reader=reader, data_path=data_path)
    loader.set_target_device(archive.model.t5.device)
    loader.index_with(archive.model.vocab)
    return loader


@contextmanager
def progress(model: T5HeadsModel, loader: DataLoader) -> Iterator[None]:
    total = sum(1 for _ in loader.iter_instances())
    with tqdm(total=total, unit=" examples", leave=False, disable=None) as bar:

        def count(module: Any, inputs: Any, output: Any) -> None:
            bar.update(len(model.scorer.examples) - bar.n)

        with model.register_forward_hook(count):
            yield


def compare_models(
    first: Archive,
    second: Archive,
    data_path: Any,
    metrics: Optional[Sequence[str]] = None,
    batch_size: Optional[int] = None,
    samples: int = SAMPLES,
    seed: int = SEED,
) -> Comparison:
    """Two results of `open_model`, each with its own reader. `metrics` default to both models'."""
    one, other = first.model.scorer, second.model.scorer
    scorer = Scorer(
        list(dict.fromkeys(one.names + other.names)) if metrics is None else metrics,
        one.settings.bleu_tokenizer or other.settings.bleu_tokenizer,
        one.settings.rouge_stemming or other.settings.rouge_stemming,
    )
    scorer.check()
    if _target_cuts(first) != _target_cuts(second):  # Perplexities must cover the same text.
        first, second = map(_with_whole_targets, (first, second))
    # Both read the data before either runs, so that a mistake costs no time.
    runs = [(own.model, whole_loader(own, data_path, batch_size)) for own in (first, second)]
    scorer.check_targets(runs[0][1])
    ones, others = (scored_examples(*run, scorer.needs_predictions) for run in runs)
    return compare(ones, others, scorer, samples, seed)


def _target_cuts(archive: Archive) -> Tuple[Any, ...]:
    task = getattr(archive.validation_dataset_reader, "task", Task())
    limits = [task.part(name).target_max_tokens for name in (None, *sorted(task.parts))]
    return archive.model.tokenizer.fingerprint, limits


def _with_whole_targets(archive: Archive) -> Archive:
    reader = archive.validation_dataset_reader
    if isinstance(reader, T5HeadsReader):
        reader = reader.with_every_part(target_max_tokens=None)
    return archive._replace(validation_dataset_reader=reader)


@torch.no_grad()
def scored_examples(model: T5HeadsModel, loader: DataLoader, predicts: bool) -> List[Example]:
    own, model.scorer = model.scorer, Scorer([])
    model.scorer.needs_predictions = predicts
    try:
        model.eval()
        with progress(model, loader):
            for batch in loader:
                model(**batch)
        model.get_metrics(reset=True)
        return model.scorer.scored
    finally:
        model.scorer = own
