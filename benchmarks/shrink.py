"""Quality against speed for models that `shrink` made, as a table for docs/surgery.md.

    python benchmarks/shrink.py ORIGINAL RUN/model.tar.gz ... --test data/multi30k/test2016 \\
        --suffixes .en .de --prefix "translate English to German: "

Each model answers the test set once, greedily, and is compared with the original as by `compare`.
Speeds are in float32, over 1,000 texts in batches and 100 of them one at a time.
"""

import argparse
from statistics import harmonic_mean
from typing import Any, Dict, List

from harness import describe_machine, markdown_table

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.checkpoints import open_model
from allennlp_t5heads.evaluation import scored_examples, whole_loader
from allennlp_t5heads.metrics.comparison import compare
from allennlp_t5heads.shrinking.timing import texts_a_second
from allennlp_t5heads.surgery.examples import sample
from allennlp_t5heads.surgery.thinning import Sizes

TURNS, TEXTS_A_TURN, SINGLY_A_TURN = 5, 200, 20


def speeds_in_turns(predictors: List[T5HeadsPredictor], pairs: List[Any]) -> Dict[str, List[float]]:
    """Totals over short turns, since a best time favours whoever met the machine's quiet moment."""
    texts = sample(pairs, TURNS * TEXTS_A_TURN)
    turns = [
        texts_a_second(predictors, texts[turn::TURNS], SINGLY_A_TURN, repeats=1)
        for turn in range(TURNS)
    ]
    return {key: list(map(harmonic_mean, zip(*(own[key] for own in turns)))) for key in turns[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("models", nargs="+", help="the original first")
    parser.add_argument("--test", required=True)
    parser.add_argument("--suffixes", nargs=2, help="of parallel files")
    parser.add_argument("--prefix")
    args = parser.parse_args()

    keys = dict(zip(["source_suffix", "target_suffix"], args.suffixes or ()))
    keys.update({"source_prefix": args.prefix} if args.prefix else {})
    predictors, examples = [], []
    for name in args.models:
        archive = open_model(name)
        reader = archive.validation_dataset_reader.updated(**keys)
        archive, model = archive._replace(validation_dataset_reader=reader), archive.model
        model.search_settings.options = model.search_options(beam_size=1)
        examples.append(scored_examples(model, whole_loader(archive, args.test, 64), True))
        predictors.append(T5HeadsPredictor(model, reader))
    speeds = speeds_in_turns(predictors, list(predictors[0].reader.pairs(args.test)))

    rows = []
    for index, (name, predictor) in enumerate(zip(args.models, predictors)):
        module = predictor.model.t5
        found = compare(examples[0], examples[index], predictors[0].model.scorer)
        row = {
            "Model": name,
            "Encoder, decoder, feed-forward": ", ".join(map(str, Sizes.of(module.geometry))),
            "Tokens": f"{module.geometry.vocab_size:,}",
            "Parameters (M)": f"{sum(weight.numel() for weight in module.parameters()) / 1e6:.1f}",
        }
        for label, own in zip(("In batches", "One text"), speeds.values()):
            row[label] = f"×{own[index] / own[0]:.2f} ({own[index]:.1f} a second)"
        for score, (first, second, low, high, _) in found.scores.items():
            change = f" ({second - first:+.2f}: {low:+.2f} to {high:+.2f})" if index else ""
            row[score] = f"{second:.2f}{change}"
        rows.append({**row, "Same answer": f"{found.agreement:.1f}%"})
    print(f"{describe_machine('torch')}; {predictors[0].kernels} kernels\n\n{markdown_table(rows)}")


if __name__ == "__main__":
    main()
