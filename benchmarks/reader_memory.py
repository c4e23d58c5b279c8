"""Peak memory of one epoch of a lazy loader, on files of 100,000 and 1,000,000 short pairs."""

import argparse
import json
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def write_pairs(path: Path, count: int) -> None:
    pairs = ((f"Room {number}", f"Zimmer {number}") for number in range(count))
    with path.open("w", encoding="utf-8") as file:
        if path.suffix == ".tsv":
            file.writelines(f"{source}\t{target}\n" for source, target in pairs)
        else:
            for index, (source, target) in enumerate(pairs):
                file.write(
                    ("," if index else "[") + json.dumps({"source": source, "target": target})
                )
            file.write("]")


def peak_megabytes(model: str, path: Path, count: int) -> tuple:
    """The process's peak before the epoch and after it. Linux reports kilobytes."""
    from allennlp_t5heads.data.reader import T5HeadsReader  # isort: skip (it repairs AllenNLP)
    from allennlp.data import Vocabulary
    from allennlp.data.data_loaders import MultiProcessDataLoader

    loader = MultiProcessDataLoader(
        T5HeadsReader(model), path, batch_size=256, max_instances_in_memory=4096, quiet=True
    )
    loader.index_with(Vocabulary())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert sum(len(batch["metadata"]) for batch in loader) == count
    return before / 1024, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--format", choices=["tsv", "json"], default="tsv")
    args = parser.parse_args()
    peaks = []
    for count in (100_000, 1_000_000):
        # A peak never falls, so each size gets a process of its own.
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with process, tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"pairs.{args.format}")
            write_pairs(path, count)
            before, peak = process.submit(peak_megabytes, args.model, path, count).result()
        peaks.append(peak)
        print(f"{count:>9,} pairs: peak {peak:.0f} MB ({before:.0f} MB before reading)", flush=True)
    print(f"ratio {peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    main()
