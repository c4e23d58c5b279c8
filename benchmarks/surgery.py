"""Measure what pruning and resizing cost and save, on English to German news.

Every model is made by the `allennlp` commands. Each result is kept in the work folder as soon as
it is known, so a run that was stopped goes on from there. docs/surgery.md has the method.
"""

import argparse
import io
import json
import random
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional
from unittest import mock

from harness import FLAN, describe_machine, lines, markdown_table

T5 = "google-t5/t5-small"
PREFIX = "translate English to German: "
TRAINING_LINES, TEST_LINES = slice(0, 2000, 2), slice(2000, 3000, 2)  # from different articles
TIMED_LINES = slice(0, None, 8)  # of the test lines
TIMED_ROUNDS = 3
CONFIG = Path(__file__).parents[1] / "training_configs" / "t5heads.libsonnet"


def random_heads(count: int) -> List[str]:
    """Heads of t5-small, drawn from all but one random head of each attention."""
    draw = random.Random(0)
    places = [f"{site}:{layer}" for site in ("encoder", "decoder", "cross") for layer in range(6)]
    heads = [f"{place}:{head}" for place in places for head in draw.sample(range(8), 7)]
    draw.shuffle(heads)
    return heads[:count]


OPERATIONS = {
    "prune 25%": ["prune", "--fraction", "0.25"],
    "prune 50%": ["prune", "--fraction", "0.5"],
    "resize 48": ["resize", "--head-size", "48"],
    "resize 32": ["resize", "--head-size", "32"],
    "random 25%": ["prune", "--heads", *random_heads(36)],
    "random 50%": ["prune", "--heads", *random_heads(72)],
}
NAMES = ["untouched", *OPERATIONS]
FLAN_NAMES = [name for name in OPERATIONS if not name.startswith("random")]


def allennlp(*arguments: Any) -> str:
    """What a command prints. It runs in this process, which spares each one the imports."""
    from allennlp.commands import main

    with mock.patch.object(sys, "argv", ["allennlp", *map(str, arguments)]):
        with redirect_stdout(io.StringIO()) as printed:
            main()
    return printed.getvalue()


class Experiment:
    def __init__(self, data: Path, work: Path) -> None:
        self.work = work
        work.mkdir(parents=True, exist_ok=True)
        english, german = (lines(data / f"wmt/newstest2013.{side}", 3000) for side in ("en", "de"))
        self.sources, self.references = english[TEST_LINES], german[TEST_LINES]
        pairs = [f"{en}\t{de}\n" for en, de in zip(english, german)]
        (work / "train.tsv").write_text("".join(pairs[TRAINING_LINES]), encoding="utf-8")
        (work / "test.en").write_text("\n".join(self.sources) + "\n", encoding="utf-8")

    def path(self, *words: str) -> Path:
        return self.work / "-".join(words).replace(" ", "-").replace("%", "")

    def kept(self, path: Path, compute: Callable[[], Dict]) -> Dict:
        file = path.with_suffix(".json")
        if not file.exists():
            start = time.process_time()
            result = {**compute(), "cpu_seconds": time.process_time() - start}
            file.write_text(json.dumps(result, indent=2), encoding="utf-8")
        return json.loads(file.read_text(encoding="utf-8"))

    def surgery(self, name: str, model: str = T5) -> Dict:
        path = self.path(model.split("/")[1], name)
        verb, *flags = OPERATIONS[name]
        flags += ["--data", str(self.work / "train.tsv"), "--prefix", PREFIX, "--json", "--force"]
        command = ["t5heads", verb, model, path.with_suffix(".tar.gz"), *flags]
        return self.kept(path, lambda: json.loads(allennlp(*command)))

    def model(self, name: str) -> str:
        if name == "untouched":
            return T5
        self.surgery(name)
        return str(self.path("t5-small", name).with_suffix(".tar.gz"))

    def fine_tuning(self, name: str) -> Dict:
        run, model, data = self.path("run", name), self.model(name), str(self.work / "train.tsv")

        def train() -> Dict:
            config = run.with_suffix(".jsonnet")
            config.write_text(
                f"(import {str(CONFIG)!r})({model!r}, {PREFIX!r}, epochs=1, rate=5e-4, device=-1, "
                f"metrics=[], train={data!r}, dev=null) + {{\n"
                "  model+: { module: { dropout: 0 } },\n"
                "  trainer+: { checkpointer: { type: 't5heads', keep_most_recent_by_count: 0 } },\n"
                "}\n",
                encoding="utf-8",
            )
            allennlp("train", config, "-s", run, "--force")
            return {"archive": f"{run.name}/model.tar.gz"}

        return self.kept(run, train)

    def scores(self, name: str, tuned: bool) -> Dict:
        import sacrebleu

        path = self.path("tuned" if tuned else "straight", name)
        model = self.work / self.fine_tuning(name)["archive"] if tuned else self.model(name)

        def translate() -> Dict:
            output = path.with_suffix(".de")
            flags = ["--prefix", PREFIX, "--beam-size", 1, "--max-steps", 128, "--force"]
            flags += ["--precision", "float32", "--output", output]
            allennlp("t5heads", "generate", model, self.work / "test.en", *flags)
            texts = lines(output, len(self.sources))
            return {
                "bleu": sacrebleu.corpus_bleu(texts, [self.references]).score,
                "chrf": sacrebleu.corpus_chrf(texts, [self.references]).score,
            }

        return self.kept(path, translate)

    def decoding_seconds(self) -> Dict:
        """The best of several rounds, in which the fine-tuned models take turns."""
        from allennlp_t5heads import T5HeadsPredictor

        def measure() -> Dict:
            archives = {name: self.work / self.fine_tuning(name)["archive"] for name in NAMES}
            predictors = {n: T5HeadsPredictor.load(a, "float32") for n, a in archives.items()}
            best = dict.fromkeys(NAMES, float("inf"))
            for name in NAMES * TIMED_ROUNDS:
                predictors[name].generate(self.sources[:1], 1, 4)  # prepares the decoder
                start = time.perf_counter()
                predictors[name].generate(self.sources[TIMED_LINES], 1, 128)
                best[name] = min(best[name], time.perf_counter() - start)
            return best

        return self.kept(self.path("decoding"), measure)

    def row(self, name: str) -> Dict[str, Any]:
        side = "before" if name == "untouched" else "after"
        report = self.surgery(NAMES[1] if name == "untouched" else name)
        return {
            "parameters": report[f"parameters_{side}"] / 1e6,
            "cache": report[f"cache_bytes_{side}"] / 1e3,
            "straight": self.scores(name, tuned=False),
            "tuned": self.scores(name, tuned=True),
            "seconds": self.decoding_seconds()[name],
        }


def quality_table(rows: Dict[str, Dict]) -> str:
    return markdown_table(
        [
            {
                "t5-small": name,
                "Parameters (M)": f"{row['parameters']:.1f}",
                "Cache (kB a token)": f"{row['cache']:.1f}",
                "Decoding time": f"{row['seconds'] / rows['untouched']['seconds']:.2f}",
                "BLEU": f"{row['straight']['bleu']:.1f}",
                "chrF": f"{row['straight']['chrf']:.1f}",
                "BLEU, fine-tuned": f"{row['tuned']['bleu']:.1f}",
                "chrF, fine-tuned": f"{row['tuned']['chrf']:.1f}",
            }
            for name, row in rows.items()
        ]
    )


def perplexity_table(experiment: Experiment) -> str:
    def cell(report: Optional[Dict]) -> str:
        if report is None:
            return ""
        before, after = report["perplexity_before"], report["perplexity_after"]
        seconds = report["cpu_seconds"]
        return f"{before:.2f} → {after:.2f} (×{after / before:.2f}), {seconds:.0f} s"

    return markdown_table(
        [
            {
                "Operation": name,
                "t5-small": cell(experiment.surgery(name)),
                "flan-t5-small": cell(
                    experiment.surgery(name, FLAN) if name in FLAN_NAMES else None
                ),
            }
            for name in OPERATIONS
        ]
    )


def draw(rows: Dict[str, Dict], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(11, 5), constrained_layout=True)
    panels = figure.subplot_mosaic(
        [["bleu", "chrf", "seconds"], ["bleu", "chrf", "cache"]], width_ratios=[3, 3, 2]
    )
    legend = []
    for kind, colour, marker in ("prune", "C0", "o"), ("resize", "C1", "s"), ("random", "0.6", "^"):
        line = [rows["untouched"], *(rows[name] for name in rows if name.startswith(kind))]
        sizes = [row["parameters"] for row in line]
        style: Dict[str, Any] = {"color": colour, "marker": marker}
        for metric in ("bleu", "chrf"):
            straight, tuned = ([row[key][metric] for row in line] for key in ("straight", "tuned"))
            panels[metric].plot(sizes, straight, linestyle="--", markerfacecolor="white", **style)
            panels[metric].plot(sizes, tuned, **style)
        panels["seconds"].plot(sizes, [r["seconds"] / line[0]["seconds"] for r in line], **style)
        panels["cache"].plot(sizes, [row["cache"] for row in line], **style)
        legend.append(Line2D([], [], label=kind.replace("random", "prune at random"), **style))
    legend.append(Line2D([], [], color="k", linestyle="--", label="straight after surgery"))
    legend.append(Line2D([], [], color="k", label="after fine-tuning"))
    panels["bleu"].legend(handles=legend, frameon=False, loc="lower right")
    titles = "BLEU", "chrF", "decoding time (untouched: 1)", "cache (kB a token)"
    for key, title in zip(("bleu", "chrf", "seconds", "cache"), titles):
        panels[key].set(title=title, xlabel="" if key == "seconds" else "parameters (millions)")
        panels[key].grid(axis="y", color="0.92")
        panels[key].spines[["top", "right"]].set_visible(False)
    for key in ("seconds", "cache"):
        panels[key].set_ylim(0, 1.1 * panels[key].get_ylim()[1])
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with wmt/newstest2013.en and .de")
    parser.add_argument("work", type=Path, help="a folder for models and results")
    parser.add_argument("--plot", type=Path, default="surgery.png", help="the picture to draw")
    args = parser.parse_args()
    experiment = Experiment(args.data, args.work)
    rows = {name: experiment.row(name) for name in NAMES}
    draw(rows, args.plot)
    tables = quality_table(rows), perplexity_table(experiment)
    print(describe_machine("torch", "sacrebleu"), *tables, sep="\n\n")


if __name__ == "__main__":
    main()
