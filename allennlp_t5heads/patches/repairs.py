"""Keeps AllenNLP working with libraries that have changed since its last release."""

import inspect
import secrets
import sys
import warnings
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, Callable, NoReturn
from urllib.parse import urljoin

import huggingface_hub
import numpy
import torch
import transformers
from transformers.utils import hub

from allennlp_t5heads.patches.adamw import AdamW
from allennlp_t5heads.patches.mechanism import lend, patch

# They would be printed on every run, about those libraries' own upkeep.
warnings.filterwarnings("ignore", "pkg_resources is deprecated", module=r"rouge\.")
warnings.filterwarnings("ignore", "You are using a .*Python version", module=r"google\.")
warnings.filterwarnings("ignore", r"`torch\.cuda\.amp\..* is deprecated", module=r"allennlp\.")
warnings.filterwarnings("ignore", r"torch\.cuda\.reset_max_memory_allocated", module=r"allennlp\.")

_Plateau = torch.optim.lr_scheduler.ReduceLROnPlateau


def _refuse(message: str) -> NoReturn:
    raise import_module("allennlp.common.checks").ConfigurationError(message)


def _refuse_push(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse(
        f"push-to-hf cannot work with huggingface_hub {huggingface_hub.__version__}, which has no "
        "Repository class. Upload with `hf upload REPOSITORY model.tar.gz` instead."
    )


def _start_plateau(stock: Callable, *args: Any, **kwargs: Any) -> None:
    def without_verbose(*args: Any, verbose: bool, **kwargs: Any) -> Any:
        return _Plateau(*args, **kwargs)

    with lend("torch.optim.lr_scheduler.ReduceLROnPlateau", without_verbose):
        stock(*args, **kwargs)


def _load_checkpoint(stock: Callable, checkpointer: Any) -> Any:
    """Schedulers and metrics leave numpy floats in the state, which torch refuses since 2.6."""
    number = numpy.float64(0)
    builders: Any = [number.__reduce__()[0], numpy.dtype, type(number.dtype)]
    with torch.serialization.safe_globals(builders):
        return stock(checkpointer)


def _start_wandb(stock: Callable, callback: Any, *args: Any, **kwargs: Any) -> None:
    if find_spec("wandb") is None:
        _refuse("The wandb callback needs its library. Run: pip install wandb")
    # AllenNLP would ask wandb.util.generate_id, which is gone.
    callback._run_id = callback._run_id or secrets.token_hex(4)
    stock(callback, *args, **kwargs)


def _without_empty_batches(stock: Callable, sampler: Any, instances: Any) -> Any:
    """The sampler makes one when even its shortest instance is over the budget."""
    return filter(None, stock(sampler, instances))


def _get_tokenizer(stock: Callable, model_name: str, **kwargs: Any) -> Any:
    # Constructors ignored this argument until transformers 4.48, and have refused it since.
    kwargs.pop("add_special_tokens", None)
    return stock(model_name, **kwargs)


def _encode_plus(stock: None, tokenizer: Any, *texts: Any, **kwargs: Any) -> Any:
    return tokenizer(*texts, **kwargs)


def _http_get(stock: Callable, url: str, *args: Any, **kwargs: Any) -> None:
    """The hub redirects small files to a bare path, which transformers 4.20 takes for a URL."""
    stock(urljoin(hub.HUGGINGFACE_CO_RESOLVE_ENDPOINT, url), *args, **kwargs)


with ExitStack() as _loans:
    if not hasattr(huggingface_hub, "Repository"):
        _loans.enter_context(lend("huggingface_hub.HfFolder", None))
        _loans.enter_context(lend("huggingface_hub.Repository", None))
    if not hasattr(transformers, "AdamW"):
        # On the module's class, because transformers replaces the module itself in later imports.
        _loans.enter_context(lend("transformers.__class__.AdamW", AdamW))
    import_module("allennlp.commands")

patch("allennlp.common.cached_transformers.get_tokenizer", _get_tokenizer)
patch("allennlp.training.callbacks.WandBCallback.on_start", _start_wandb)
if not hasattr(huggingface_hub, "Repository"):
    patch("allennlp.commands.push_to_hf.push_to_hf", _refuse_push)
    patch("allennlp.common.push_to_hf", _refuse_push)
if not hasattr(transformers.PreTrainedTokenizerBase, "encode_plus"):
    patch("transformers.PreTrainedTokenizerBase.encode_plus", _encode_plus)
if hasattr(hub, "get_from_cache"):
    patch("transformers.utils.hub.http_get", _http_get)
if hasattr(torch.serialization, "safe_globals"):
    patch("allennlp.training.Checkpointer.load_checkpoint", _load_checkpoint)
if "verbose" not in inspect.signature(_Plateau).parameters:
    patch(
        "allennlp.training.learning_rate_schedulers.ReduceOnPlateauLearningRateScheduler.__init__",
        _start_plateau,
    )
if sys.version_info >= (3, 11, 5):
    # The loader makes its progress bars' lock for forking, which spawned workers now refuse.
    _lock = torch.multiprocessing.get_context("spawn").RLock
    _processes = SimpleNamespace(**{**vars(torch.multiprocessing), "RLock": _lock})
    patch("allennlp.data.data_loaders.multiprocess_data_loader.mp", _processes)

patch("allennlp.data.samplers.MaxTokensBatchSampler.get_batch_indices", _without_empty_batches)
