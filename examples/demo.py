"""Fine-tune flan-t5-small with `allennlp train`, and show its answers from before and after."""

import argparse
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

CONFIG = Path(__file__).resolve().parents[1] / "training_configs" / "flan_t5_small.jsonnet"
SCORED, SHOWN = 64, 8  # how many of the validation pairs
# A high rate, as there are few steps. No search in validation, as `compare` runs it once.
OVERRIDES = {
    "trainer.num_epochs": 4,
    "trainer.optimizer.lr": 1e-3,
    "model.metrics": [],
}


def unused_run_folder() -> Path:
    """runs/demo-1, or the first after it that does not exist."""
    folders = (Path("runs") / f"demo-{number}" for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def fine_tune(train: str, dev: str, run: Path) -> None:
    arguments = ["train", str(CONFIG), "-s", str(run), "-o", json.dumps(OVERRIDES)]
    print(f"$ TRAIN={train} DEV={dev} allennlp", *arguments[:-1], repr(arguments[-1]), flush=True)
    environment = {"ALLENNLP_LOG_LEVEL": "WARNING", **os.environ, "TRAIN": train, "DEV": dev}
    command = [sys.executable, "-m", "allennlp_t5heads", *arguments]
    status = subprocess.run(command, env=environment).returncode
    if status:
        sys.exit(status)  # the command has said why
    for checkpoint in run.glob("*_state_*.th"):  # 2.4 GB, and only needed to resume or average
        checkpoint.unlink()


def compare(archive: Path, dev: str) -> None:
    import sacrebleu

    from allennlp_t5heads import T5HeadsPredictor

    tuned = T5HeadsPredictor.load(str(archive))
    config = json.loads(archive.with_name("config.json").read_text(encoding="utf-8"))
    untuned = T5HeadsPredictor.load(
        config["model"]["model_name"], prefix=tuned.reader.source_prefix
    )
    pairs = list(itertools.islice(tuned.reader.pairs(dev), SCORED))
    sources, wanted = [pair.source for pair in pairs], [pair.references[0] for pair in pairs]
    before = untuned.generate(sources, beam_size=1, max_steps=128)
    after = tuned.generate(sources, beam_size=1, max_steps=128)

    for row in itertools.islice(zip(sources, before, after, wanted), SHOWN):
        print()
        for label, text in zip(("source", "before", "after", "wanted"), row):
            print(f"{label:>8}  {text}")
    old, new = (sacrebleu.corpus_chrf(texts, [wanted]).score for texts in (before, after))
    print(f"\nchrF on {len(pairs)} validation pairs: {old:.1f} before, {new:.1f} after")
    print(f"Try it: .venv/bin/allennlp t5heads generate {archive} INPUT.txt --output OUTPUT.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True, help="the pairs to learn from")
    parser.add_argument("--dev", required=True, help="other pairs, to compare on")
    args = parser.parse_args()
    for path in (args.train, args.dev):
        if not os.path.isfile(path):
            parser.error(f"{path} is not a file")
    run = unused_run_folder()
    fine_tune(args.train, args.dev, run)
    compare(run / "model.tar.gz", args.dev)


if __name__ == "__main__":
    main()
