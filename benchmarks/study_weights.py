"""Score the runs of the Multi30k study that give the output term smaller weights."""

import argparse
import json
from pathlib import Path
from statistics import mean, stdev
from typing import Dict, List

from harness import describe_machine, lines, markdown_table
from sacrebleu.metrics import BLEU, CHRF
from scipy.stats import t
from study_runs import OUTPUT_WEIGHTS, SEEDS, weight_run

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.analysis.diversity import head_diversity

Result = Dict[str, float]


def score(run: Path, english: List[str], german: List[str]) -> Result:
    predictor = T5HeadsPredictor.load(run / "model.tar.gz", precision="float32")
    texts = predictor.generate(english, batch_size=64)
    ids = predictor.reader.encode_sources(english), predictor.reader.encode_targets(german)
    return {
        "bleu": BLEU().corpus_score(texts, [german]).score,
        "chrf": CHRF().corpus_score(texts, [german]).score,
        "perplexity": json.loads((run / "metrics.json").read_text())["best_validation_perplexity"],
        "output": head_diversity(predictor.model.t5, *ids).overall["output"],
    }


def row(weight: float, results: List[Result], baselines: List[Result]) -> Dict[str, str]:
    """Means over the seeds. Each run is compared with the baseline of its own seed."""
    means = {key: mean(result[key] for result in results) for key in results[0]}
    gains = [result["bleu"] - baseline["bleu"] for result, baseline in zip(results, baselines)]
    interval = t.ppf(0.975, len(gains) - 1) * stdev(gains) / len(gains) ** 0.5
    return {
        "Weight": str(weight or "none"),
        "BLEU of each seed": ", ".join(f"{result['bleu']:.1f}" for result in results),
        "Mean BLEU": f"{means['bleu']:.1f}",
        "Gain": f"{mean(gains):+.1f} ± {interval:.1f}" if weight else "",
        "chrF": f"{means['chrf']:.1f}",
        "Validation perplexity": f"{means['perplexity']:.2f}",
        "Output": f"{means['output']:.3f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds multi30k/")
    parser.add_argument("--output", type=Path, default=Path("runs/study"), help="of study_runs.py")
    args = parser.parse_args()
    test = [lines(args.data / "multi30k" / f"test2016.{side}", 1000) for side in ("en", "de")]
    results = {
        weight: [score(args.output / weight_run(weight, seed), *test) for seed in SEEDS]
        for weight in OUTPUT_WEIGHTS
    }
    print(describe_machine("torch", "sacrebleu"))
    print(markdown_table([row(weight, results[weight], results[0]) for weight in results]))


if __name__ == "__main__":
    main()
