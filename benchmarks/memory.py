"""Peak memory of the verbs that change a model, above imports and as a ratio to its weights.

Each verb is the real command in a process of its own. A peak is Linux's largest resident size: it
counts the pages of a mapped file that were touched, and not the disk cache behind a plain read.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any, Dict, List, Tuple

from harness import describe_machine, lines, markdown_table

PAIRS = 30  # The peak depends on the longest batch, and not on the number of batches.
AVERAGED = 3


def run(*arguments: Any) -> Tuple[float, str]:
    """A verb's peak in bytes, and what it printed."""
    command = [sys.executable, "-m", "allennlp_t5heads", "t5heads", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    return usage.ru_maxrss * 1024, printed


def write_run(archive: Path, folder: Path) -> None:
    """A run folder whose checkpoints are all the archive's weights."""
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    for epoch in range(1, AVERAGED + 1):
        os.link(folder / "weights.th", folder / f"model_state_e{epoch}_b0.th")


def verbs(model: str, geometry: Dict[str, Any], work: Path, output: Path) -> Dict[str, List[Any]]:
    archive, pairs, new = work / "model.tar.gz", work / "pairs.tsv", output / "new.tar.gz"
    head, width = (geometry[key] * 3 // 4 for key in ("attention_head_size", "feedforward_size"))
    resize = ["resize", archive, new, "--data", pairs]
    return {
        "import": ["import", model, new],
        "export": ["export", archive, output / "new"],
        "average": ["average", work / "run", new, "--last", AVERAGED],
        "add-tokens": ["add-tokens", archive, output / "new", "--tokens", "<sep>"],
        "trim": ["trim", archive, output / "new", "--data", pairs],
        "rank": ["rank", archive, pairs],
        "prune": ["prune", archive, new, "--data", pairs, "--fraction", 0.125],
        "resize --head-size": [*resize, "--head-size", head],
        "resize --feedforward-size": [*resize, "--feedforward-size", width],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds multi30k/")
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the verbs' names")
    args = parser.parse_args()

    imports, printed = run("inspect", args.model, "--json")  # It reads no weights.
    report, rows = json.loads(printed), []
    weights = report["memory_bytes"]["weights"]
    with tempfile.TemporaryDirectory(dir=".") as name:
        work = Path(name)
        sides = (lines(args.data / "multi30k" / f"val.{side}", PAIRS) for side in ("en", "de"))
        text = "".join(f"{source}\t{target}\n" for source, target in zip(*sides))
        (work / "pairs.tsv").write_text(text, encoding="utf-8")
        prefix = "translate English to German: "
        run("import", args.model, work / "model.tar.gz", "--prefix", prefix)
        write_run(work / "model.tar.gz", work / "run")
        for label, arguments in verbs(args.model, report["geometry"], work, work / "out").items():
            if any(part in label for part in args.only):
                (work / "out").mkdir()
                above = max(run(*arguments)[0] - imports, 0)
                shutil.rmtree(work / "out")
                ratio = f"{above / weights:.2f}"
                rows.append(
                    {"Verb": label, "MB above imports": f"{above / 1e6:.0f}", "× weights": ratio}
                )
    sizes = f"{weights / 1e6:.0f} MB of weights, {imports / 1e6:.0f} MB of imports"
    print(f"{describe_machine('torch')}; {args.model}: {sizes}\n")
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
