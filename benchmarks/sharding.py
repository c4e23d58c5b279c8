"""Each process's peak memory in a whole run at mt5-small's size, sharded and in one process.

Both are the real command: loading, steps with AdamW, validation with a search, a checkpoint and
the archive. The one process takes batches of the size that each sharded process takes.
"""

import argparse
import json
import multiprocessing.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Dict

from harness import describe_machine, lines, markdown_table, peak_megabytes, random_mt5

CONFIG = Path(__file__).parents[1] / "training_configs" / "distributed.jsonnet"
PEAKS = "T5HEADS_BENCHMARK_PEAKS"  # the folder in which each process leaves its figure


def note_peak(imports: float) -> None:
    name = multiprocessing.current_process().name
    Path(os.environ[PEAKS], f"{name}.peak").write_text(str(peak_megabytes() - imports))


def peaks(args: argparse.Namespace, model: str, distributed: Any) -> Dict[str, float]:
    """Megabytes above the imports, by process."""
    pairs = args.batch_size * (args.processes if distributed else 1)
    texts = (lines(args.data / "multi30k" / f"val.{side}", 1000) for side in ("en", "de"))
    rows = [f"{source}\t{target}\n" for source, target in zip(*texts)]
    overrides = {
        "dataset_reader.model_name": model,
        "model.model_name": model,
        "model.beam_search.max_steps": 8,
        "data_loader.batch_sampler.batch_size": args.batch_size,
        "trainer.num_epochs": 1,
        "distributed": distributed,
    }
    with tempfile.TemporaryDirectory(dir=args.work) as folder:
        env = {PEAKS: folder, "OMP_NUM_THREADS": "1", **os.environ}
        env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), env.get("PYTHONPATH", "")])
        for name, count in (("TRAIN", pairs * args.steps), ("DEV", pairs)):
            env[name] = f"{folder}/{name}.tsv"
            Path(env[name]).write_text("".join(rows[:count]), encoding="utf-8")
        command = [sys.executable, "-m", "allennlp", "train", str(CONFIG), "-s", f"{folder}/run"]
        command += ["-o", json.dumps(overrides), "--include-package", Path(__file__).stem]
        subprocess.run(command, env=env, stdout=sys.stderr, check=True)
        return {file.stem: float(file.read_text()) for file in sorted(Path(folder).glob("*.peak"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds multi30k/")
    parser.add_argument("--work", type=Path, default=Path("runs/bench"), help="needs 8 GB")
    parser.add_argument("--model", help="in place of random weights at mt5-small's size")
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    model = args.model or random_mt5(args.work)

    (alone,) = peaks(args, model, None).values()
    block = {"cuda_devices": [-1] * args.processes, "ddp_accelerator": {"type": "t5heads_fsdp"}}
    launcher, *workers = peaks(args, model, block).values()
    found = {
        "Unsharded": alone,
        **{f"Sharded, process {rank}": peak for rank, peak in enumerate(workers)},
        "Their launcher, which archives": launcher,
    }
    rows = [
        {"Process": name, "MB above imports": f"{peak:.0f}", "Share": f"{peak / alone:.2f}"}
        for name, peak in found.items()
    ]
    print(f"{describe_machine('torch')}\n\n{markdown_table(rows)}")


if __name__ == "__main__":
    main()
elif PEAKS in os.environ:  # Each process of the run imports this file after the plugin.
    multiprocessing.util.Finalize(None, note_peak, [peak_megabytes()], exitpriority=0)
