"""Score the finished runs of the Multi30k study: two tables and a plot."""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any, Dict, List

import torch
from harness import describe_machine, lines, markdown_table
from sacrebleu.metrics import BLEU, CHRF
from study_runs import ATTENTION_RUNS, BASELINE, TRAINING_RUNS

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.analysis.diversity import head_diversity
from allennlp_t5heads.analysis.exposure import exposure_bias
from allennlp_t5heads.layers.batches import Tokens
from allennlp_t5heads.training.optimizer import FastAdamW

RESAMPLES = 1000
BATCH_SIZE = 64
TIMED_STEPS = 20
LAST_STEP = 2200


def self_attention_parameters(module: Any) -> int:
    return sum(w.numel() for name, w in module.named_parameters() if ".self_attention." in name)


def score(archive: Path, english: List[str], german: List[str]) -> Dict[str, Any]:
    """In float32, whatever the run trained in."""
    predictor = T5HeadsPredictor.load(archive, precision="float32")
    module = predictor.model.t5
    ids = predictor.reader.encode_sources(english), predictor.reader.encode_targets(german)
    result = {
        "parameters": self_attention_parameters(module),
        "diversity": head_diversity(module, *ids).overall,
        "exposure_gap": exposure_bias(module, *ids).overall.accuracy_gap,
        "perplexity": json.loads(archive.with_name("metrics.json").read_text())[
            "best_validation_perplexity"
        ],
    }
    if module.geometry.encoder_attention["type"] in ("aposnet", "rposnet"):
        module.precompute()
    start = time.perf_counter()
    result["texts"] = predictor.generate(english, batch_size=BATCH_SIZE)
    result["sentences_per_second"] = len(english) / (time.perf_counter() - start)
    result["precomputed_parameters"] = self_attention_parameters(module)
    return result


def step_times(
    archives: Dict[str, Path], english: List[str], german: List[str]
) -> Dict[str, float]:
    """Each run's median seconds for a float32 training step, taking turns at the same batches."""
    predictors = {name: T5HeadsPredictor.load(path, "float32") for name, path in archives.items()}
    reader = predictors[BASELINE].reader
    sides = reader.encode_sources(english), reader.encode_targets(german)
    order = sorted(range(len(english)), key=lambda row: len(sides[0][row]))
    rows = order[len(order) // 2 :][:BATCH_SIZE]
    batch = [Tokens.padded([ids[row] for row in rows], torch.device("cpu")) for ids in sides]
    models = {name: predictor.model.train() for name, predictor in predictors.items()}
    optimizers = {name: FastAdamW(list(m.named_parameters()), lr=0) for name, m in models.items()}
    seconds: Dict[str, List[float]] = {name: [] for name in models}
    for _ in range(TIMED_STEPS):
        for name, model in models.items():
            model.optimizer_steps = LAST_STEP
            start = time.perf_counter()
            optimizers[name].zero_grad()
            model.losses(*batch).total.backward()
            optimizers[name].step()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def add_text_scores(results: Dict[str, Dict[str, Any]], german: List[str]) -> None:
    from sacrebleu.significance import PairedTest

    systems = [(name, result["texts"]) for name, result in results.items()]
    test = PairedTest(systems, {"BLEU": BLEU()}, [german], test_type="bs", n_samples=RESAMPLES)
    signatures, scores = test()
    print(f"BLEU: {signatures['BLEU']}\n")
    for result, bleu in zip(results.values(), scores["BLEU"]):
        result.update(bleu=bleu.score, interval=bleu.ci, p_value=bleu.p_value)
        result["chrf"] = CHRF().corpus_score(result["texts"], [german]).score


def quality_cells(name: str, result: Dict[str, Any]) -> Dict[str, str]:
    return {
        "Run": f"`{name}`",
        "BLEU": f"{result['bleu']:.1f} ± {result['interval']:.1f}",
        "p": "" if name == BASELINE else f"{result['p_value']:.3f}",
        "chrF": f"{result['chrf']:.1f}",
        "Validation perplexity": f"{result['perplexity']:.2f}",
    }


def attention_row(name: str, result: Dict[str, Any]) -> Dict[str, str]:
    before, after = result["parameters"], result["precomputed_parameters"]
    return {
        **quality_cells(name, result),
        "Self-attention parameters": f"{before:,}",
        "Precomputed": "" if after == before else f"{after:,}",
        "Sentences/s": f"{result['sentences_per_second']:.0f}",
    }


def training_row(name: str, result: Dict[str, Any], step_ratio: float) -> Dict[str, str]:
    return {
        **quality_cells(name, result),
        **{term.capitalize(): f"{value:.3f}" for term, value in result["diversity"].items()},
        "Exposure gap": f"{100 * result['exposure_gap']:.1f}",
        "Step time": f"{step_ratio:.2f}×",
    }


def plot(results: Dict[str, Dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    groups = (("attention", ATTENTION_RUNS), ("dot_product, trained differently", TRAINING_RUNS))
    for label, runs in groups:
        names = sorted(set(runs) & set(results), key=lambda name: -results[name]["bleu"])
        bleus, intervals = ([results[name][key] for name in names] for key in ("bleu", "interval"))
        axes.errorbar(bleus, names, xerr=intervals, fmt="o", capsize=3, label=label)
    axes.axvline(results[BASELINE]["bleu"], color="grey", linewidth=1, linestyle=":")
    axes.invert_yaxis()
    axes.set_title("Multi30k test2016, English to German: one seed, small models")
    axes.set_xlabel("BLEU, with its 95% bootstrap interval")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds multi30k/")
    parser.add_argument("--output", type=Path, default=Path("runs/study"), help="of study_runs.py")
    args = parser.parse_args()
    archives = {
        name: args.output / name / "model.tar.gz" for name in (*ATTENTION_RUNS, *TRAINING_RUNS)
    }
    archives = {name: archive for name, archive in archives.items() if archive.exists()}
    if BASELINE not in archives:
        parser.error(f"{args.output} has no finished {BASELINE} run; run study_runs.py first")
    test = [lines(args.data / "multi30k" / f"test2016.{side}", 1000) for side in ("en", "de")]

    print(describe_machine("torch", "sacrebleu"), f"; {torch.get_num_threads()} threads")
    results = {name: score(archive, *test) for name, archive in archives.items()}
    add_text_scores(results, test[1])
    print(markdown_table([attention_row(n, results[n]) for n in ATTENTION_RUNS if n in results]))
    compared = {name: archives[name] for name in (BASELINE, *TRAINING_RUNS) if name in archives}
    seconds = step_times(compared, *test)
    print(f"\nA baseline step takes {seconds[BASELINE] * 1000:.0f} ms.\n")
    ratios = {name: seconds[name] / seconds[BASELINE] for name in compared}
    print(markdown_table([training_row(name, results[name], ratios[name]) for name in compared]))
    plot(results, args.output / "study.png")


if __name__ == "__main__":
    main()
