"""Where our code stands in for AllenNLP's, because no registry leads there."""

from typing import Any, Callable

from allennlp_t5heads.checkpoints import stored_config
from allennlp_t5heads.commands import error_exit, ownership, plugins, terminal
from allennlp_t5heads.compat.serialization import HAS_WEIGHTS_ONLY
from allennlp_t5heads.patches import reader_roles
from allennlp_t5heads.patches.mechanism import lend, patch


def _import_without_downloads(stock: Callable, *args: Any, **kwargs: Any) -> None:
    """allennlp-models fetches NLTK data for NarrativeQA on import, with no time limit."""
    with lend("nltk.download", lambda *args, **kwargs: False):
        stock(*args, **kwargs)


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

patch("allennlp.commands.train.TrainModel.from_partial_objects", reader_roles.build_training)
