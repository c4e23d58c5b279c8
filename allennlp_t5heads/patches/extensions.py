"""Where our code stands in for AllenNLP's, because no registry leads there."""

from typing import Any, Callable

from allennlp_t5heads.checkpoints import stored_config
from allennlp_t5heads.commands import error_exit, ownership, plugins, terminal
from allennlp_t5heads.compat.serialization import HAS_WEIGHTS_ONLY
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.patches.mechanism import lend, patch


def _import_without_downloads(stock: Callable, *args: Any, **kwargs: Any) -> None:
    """allennlp-models fetches NLTK data for NarrativeQA on import, with no time limit."""
    with lend("nltk.download", lambda *args, **kwargs: False):
        stock(*args, **kwargs)


def _build_training(stock: Callable, cls: type, *args: Any, **keys: Any) -> Any:
    """Tells our reader whether it reads for training or for scoring, which AllenNLP does not.

    Data that is checked here is not checked again by each loader worker in each epoch.
    """
    reader = keys.get("dataset_reader")
    data, learnt = keys.get("train_data_path"), {}
    scoring = keys.get("validation_dataset_reader") or reader
    if isinstance(reader, T5HeadsReader):
        keys["dataset_reader"] = reader = reader.with_parts_of(data)
        learnt = reader.learn_task(data)
    if isinstance(scoring, T5HeadsReader):
        scoring = scoring.with_parts_of(data).knowing(learnt).for_evaluation()
        for path in filter(None, map(keys.get, ("validation_data_path", "test_data_path"))):
            scoring.summarize(path)
        keys["validation_dataset_reader"] = scoring
    return stock(cls, *args, **keys)


patch("allennlp.commands.main", error_exit.main)
patch("allennlp.commands.import_module_and_submodules", plugins.include_package)
patch("allennlp.commands.import_plugins", plugins.import_plugins_or_wait)
patch("allennlp.common.Registrable.resolve_class_name", stored_config.resolve_class_name)
patch("allennlp.common.Params.pop_choice", plugins.pop_choice)
patch("allennlp.common.Registrable.resolve_class_name", plugins.resolve_class_name)
patch("allennlp.common.plugins.import_module_and_submodules", _import_without_downloads)

patch("allennlp.common.logging.prepare_global_logging", terminal.prepare_logging)
patch("allennlp.common.Tqdm.tqdm", terminal.progress_bar)

patch("allennlp.commands.train.archive_model", ownership.archive_model)
patch("allennlp.models.archival.load_archive", ownership.load_archive)
patch("allennlp.models.load_archive", ownership.load_archive)
patch("allennlp.predictors.predictor.load_archive", ownership.load_archive)
if not HAS_WEIGHTS_ONLY:
    patch("torch.load", stored_config.load_only_tensors)

patch("allennlp.commands.train.TrainModel.from_partial_objects", _build_training)
