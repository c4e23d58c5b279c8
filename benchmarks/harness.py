"""What the benchmarks share: the device, a process for each contender, readings and tables."""

import argparse
import multiprocessing
import os
import platform
import re
import time
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Callable, Dict, List, Sequence

MT5_SMALL = {
    "vocab_size": 250_112,
    "num_attention_heads": 6,
    "feedforward_size": 1024,
    "num_encoder_layers": 8,
    "num_decoder_layers": 8,
    "activation": "gelu_new",
    "gated_feedforward": True,
    "tie_word_embeddings": False,
    "scale_output": False,
}
MULTILINGUAL_TOKENIZER = "FacebookAI/xlm-roberta-base"
FLAN = "google/flan-t5-small"
_DEVICE = "BENCHMARK_CUDA_DEVICE"


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds --threads and --cuda-device, which reach every process that is started afterwards."""
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cuda-device", type=int, default=-1, help="the GPU's id; -1 is the CPU")
    args = parser.parse_args()
    os.environ.update({"OMP_NUM_THREADS": str(args.threads), _DEVICE: str(args.cuda_device)})
    if on_gpu():
        problem = in_own_process(_device_problem)
        if problem:
            parser.error(problem)
    return args


def _device_problem() -> str:
    from allennlp_t5heads.compat.devices import require_device

    try:
        require_device(cuda_device())
    except Exception as error:
        return str(error)
    return ""


def cuda_device() -> int:
    return int(os.environ.get(_DEVICE, -1))


def on_gpu() -> bool:
    return cuda_device() >= 0


def device() -> str:
    """The device as torch names it."""
    return f"cuda:{cuda_device()}" if on_gpu() else "cpu"


def _cuda() -> Any:
    import torch

    return torch.cuda


def clock() -> float:
    """Seconds, read when the device has finished the work that it was given."""
    if on_gpu():
        _cuda().synchronize(cuda_device())
    return time.perf_counter()


def has_bfloat16() -> bool:
    """Whether the device has instructions for it."""
    if on_gpu():
        return _cuda().get_device_capability(cuda_device())[0] >= 8
    return "bf16" in Path("/proc/cpuinfo").read_text()


class Contender:
    """An object that lives in a fresh process of its own, so that its memory is its own."""

    def __init__(self, build: Callable[..., Any], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(far_end, build, arguments), daemon=True
        )
        self._process.start()

    def call(self, method: str, *arguments: Any) -> Any:
        self._pipe.send((method, arguments))
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.send(None)
        self._process.join()


def _serve(pipe: Connection, build: Callable[..., Any], arguments: Sequence[Any]) -> None:
    served = build(*arguments)
    for method, arguments in iter(pipe.recv, None):
        pipe.send(getattr(served, method)(*arguments))


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def peak_megabytes() -> float:
    """This process's largest resident size so far, or on a GPU the most that its tensors held."""
    if on_gpu():
        return _cuda().max_memory_allocated(cuda_device()) / 1e6
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def random_mt5(work: Path) -> str:
    """Random weights at mt5-small's size, with a real multilingual tokenizer as large as its."""
    folder = work / "mt5-small-random"
    if not folder.exists():
        in_own_process(_write_random_mt5, folder)
    return str(folder)


def _write_random_mt5(folder: Path) -> None:
    import shutil
    import tempfile

    import torch
    from huggingface_hub import hf_hub_download

    from allennlp_t5heads import T5HeadsModule
    from allennlp_t5heads.checkpoints import Checkpoint, write_folder
    from allennlp_t5heads.checkpoints.checkpoint import weights_of
    from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

    with tempfile.TemporaryDirectory() as alone:
        pieces = hf_hub_download(MULTILINGUAL_TOKENIZER, "sentencepiece.bpe.model")
        shutil.copy(pieces, Path(alone, "spiece.model"))  # the form in which mT5 has its own
        Path(alone, "tokenizer_config.json").write_text('{"pad_token": "<s>", "extra_ids": 0}')
        tokenizer = TextTokenizer.load(alone)
    torch.manual_seed(0)
    ids = {"pad_token_id": tokenizer.pad_id, "eos_token_id": tokenizer.eos_id}
    module = T5HeadsModule(decoder_start_token_id=tokenizer.pad_id, **ids, **MT5_SMALL)
    write_folder(
        Checkpoint("mt5", "t5heads", module.geometry, tokenizer, weights_of(module), {}, {}), folder
    )


def lines(path: Path, count: int) -> List[str]:
    return path.read_text(encoding="utf-8").split("\n")[:count]


def news_sample(data: Path, language: str) -> List[str]:
    """128 lines from all over newstest2013, as speeds differ from one article to the next."""
    return lines(data / "wmt" / f"newstest2013.{language}", 3000)[::23][:128]


def describe_machine(*packages: str) -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    machine = (processor or [platform.machine()])[0]
    if on_gpu():
        machine = f"{_cuda().get_device_name(cuda_device())}, beside {machine}"
    return f"{machine}; Python {platform.python_version()}, {versions}"


def markdown_table(rows: List[Dict[str, Any]]) -> str:
    header = list(rows[0])
    cells = [header, ["---"] * len(header), *([str(row[key]) for key in header] for row in rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)
