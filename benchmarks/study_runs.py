"""Train the runs of the Multi30k study: one recipe, and one change for each run.

Finished runs are skipped and interrupted ones go on. study_report.py and study_weights.py
then score them.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Dict

CONFIG = Path(__file__).parents[1] / "training_configs" / "multi30k_small.jsonnet"
ALLENNLP = [sys.executable, "-m", "allennlp_t5heads"]
SUBWORDS = 5000


def _attention(encoder: str, decoder: str = "") -> Dict[str, Any]:
    return {
        "model.module.encoder_attention": {"type": encoder},
        "model.module.decoder_attention": {"type": decoder or encoder},
    }


def _heads(count: int, size: int) -> Dict[str, Any]:
    return {"model.module.num_attention_heads": count, "model.module.attention_head_size": size}


BASELINE = "dot_product"
ATTENTION_RUNS = {
    **{
        name: _attention(name)
        for name in (BASELINE, "shaw", "aposnet", "rposnet", "linear", "gated_linear", "gaussian")
    },
    "fnet": _attention("fnet", decoder=BASELINE),
    "one_head": _heads(1, 128),
    "three_heads": _heads(3, 32),
}
TRAINING_RUNS = {
    **{
        f"{term}_term": {"model.disagreement": {"terms": [term]}}
        for term in ("subspace", "position", "output")
    },
    "scheduled_sampling": {"model.scheduled_sampling": {"type": "linear", "c": 0.3 / 2200}},
}
OUTPUT_WEIGHTS, SEEDS = (0, 0.01, 0.1), (1, 2, 3)


def weight_run(weight: float, seed: int) -> str:
    return f"weight_{weight}_seed_{seed}"


WEIGHT_RUNS = {
    weight_run(weight, seed): {
        "trainer.num_epochs": 3,
        **dict.fromkeys(["random_seed", "numpy_seed", "pytorch_seed"], seed),
        **({"model.disagreement": {"terms": ["output"], "weight": weight}} if weight else {}),
    }
    for seed in SEEDS
    for weight in OUTPUT_WEIGHTS
}
RUNS = {**ATTENTION_RUNS, **TRAINING_RUNS, **WEIGHT_RUNS}


def train(name: str, args: argparse.Namespace) -> None:
    run = args.output / name
    if (run / "model.tar.gz").exists():
        return
    environment = {
        **os.environ,
        "TOKENIZER": str(args.output / "tokenizer"),
        "TRAIN": str(args.data / "multi30k" / "train"),
        "DEV": str(args.data / "multi30k" / "val"),
        "OMP_NUM_THREADS": str(args.threads),
    }
    overrides = json.dumps({**RUNS[name], "model.precision": args.precision})
    command = [*ALLENNLP, "train", str(CONFIG), "-s", str(run), "-o", overrides]
    command += ["--file-friendly-logging", *(["--recover"] if run.exists() else [])]
    sys.stderr.write(f"Training {name}; its log is {run}.log\n")  # in one piece, as runs overlap
    with open(f"{run}.log", "ab") as log:
        subprocess.run(command, env=environment, stdout=log, stderr=log, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds multi30k/")
    parser.add_argument("--output", type=Path, default=Path("runs/study"))
    parser.add_argument("--only", nargs="+", choices=list(RUNS), default=list(RUNS), metavar="RUN")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--threads", type=int, default=1, help="for each run")
    args = parser.parse_args()

    tokenizer = args.output / "tokenizer"
    if not tokenizer.exists():
        texts = [str(args.data / "multi30k" / f"train.{language}") for language in ("en", "de")]
        command = [*ALLENNLP, "t5heads", "train-tokenizer", str(tokenizer), "--size", str(SUBWORDS)]
        subprocess.run([*command, "--data", *texts], check=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda name: train(name, args), args.only))


if __name__ == "__main__":
    main()
