"""What is installed and how each comparison went, with nothing that tells whose machine it is."""

import io
import logging
import math
import platform
import re
import tempfile
import traceback
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import distributions
from pathlib import Path
from typing import Dict, Iterator, NamedTuple, Optional

import torch

from allennlp_t5heads.checking.comparisons import COMPARISONS, Mismatch, Trial
from allennlp_t5heads.checking.reference import Reference
from allennlp_t5heads.compat import kernels
from allennlp_t5heads.compat.devices import IS_CLASSIC, require_device
from allennlp_t5heads.engine.library import available, chosen_library
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.precision import PRECISIONS

_PACKAGE = Path(__file__).parents[1]
_PATH = re.compile(r"""(?<!\w)(\w:)?([\\/]+[^\\/'",:;]+)+[\\/]+[^\s'",:;]*""")


class Outcome(NamedTuple):
    precision: str
    check: str
    status: str  # "ok", "failed" or "skipped"
    error: Optional[float] = None
    limit: Optional[float] = None
    detail: str = ""


def environment(cuda_device: int) -> Dict[str, str]:
    library = chosen_library() if cuda_device < 0 else None
    packages = ("allennlp_t5heads", "allennlp", "transformers", "tokenizers")
    installed = [each for name in packages for each in list(distributions(name=name))[:1]]
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    gpus = [f"{number}: {_describe_gpu(number)}" for number in range(torch.cuda.device_count())]
    return {
        "stack": f"{'classic' if IS_CLASSIC else 'current'}, Python {platform.python_version()}",
        "system": f"{platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, built for CUDA {torch.version.cuda or 'not at all'}",
        "packages": ", ".join(f"{each.metadata['Name']} {each.version}" for each in installed),
        "processor": f"{[*names, platform.processor()][0]}, {torch.get_num_threads()} threads",
        "gpus": "; ".join(gpus) or "none",
        "device": "cpu" if cuda_device < 0 else f"cuda:{cuda_device}",
        "kernels": f"{library.kernels if library else 'torch'} for searches "
        f"(built: {', '.join(available()) or 'none'}); "
        f"torch has {'' if kernels.HAS_FUSED_ATTENTION else 'no '}fused attention",
    }


def _describe_gpu(number: int) -> str:
    try:
        card = torch.cuda.get_device_properties(number)
    except (RuntimeError, AssertionError):  # The second is from a build without CUDA.
        return "torch cannot open it"
    return f"{card.name}, capability {card.major}.{card.minor}, {card.total_memory / 1e9:.0f} GB"


def outcomes(cuda_device: int) -> Iterator[Outcome]:
    """Every comparison in every precision, each as soon as it is known."""
    with tempfile.TemporaryDirectory() as temporary:
        try:
            with _silence():
                require_device(cuda_device)
                reference = Reference(Path(temporary, "model"))
        except Exception as error:
            yield Outcome("any", "setting up", "failed", detail=_describe(error))
            return
        for precision in PRECISIONS:
            trial = Trial(reference, precision, cuda_device)
            for name, comparison in COMPARISONS.items():
                if not (comparison.trains and precision == "int8"):
                    yield outcome(name, trial)


def outcome(name: str, trial: Trial) -> Outcome:
    comparison, about = COMPARISONS[name], (trial.precision, name)
    try:
        with _silence():
            if reason := comparison.reason_to_skip(trial):
                return Outcome(*about, "skipped", detail=reason)
            error, limit = comparison.run(trial), comparison.limit(trial)
    except Exception as failure:
        return Outcome(*about, "failed", detail=_describe(failure))
    if not math.isfinite(error):
        return Outcome(*about, "failed", detail="Some numbers are not finite.")
    return Outcome(*about, "ok" if error <= limit else "failed", error, limit)


@contextmanager
def _silence() -> Iterator[None]:
    """The libraries' logs, warnings and progress bars name files."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _describe(error: Exception) -> str:
    """Its first line, without paths, and our last line that it passed."""
    text = _PATH.sub("<path>", str(error).strip().partition("\n")[0])
    if isinstance(error, (Mismatch, InputError)):
        return text
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if _PACKAGE in Path(frame.filename).parents][-1]
    place = Path(last.filename).relative_to(_PACKAGE).as_posix()
    return f"{type(error).__name__} at {place}:{last.lineno}: {text}"
