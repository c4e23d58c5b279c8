"""`allennlp train`, which ends by saying what the run holds, or how to go on after a stop."""

import argparse
import logging
import shlex
from pathlib import Path
from typing import Iterator

from allennlp.commands import train
from allennlp.common.util import SigTermReceived

from allennlp_t5heads.commands import options
from allennlp_t5heads.commands.ownership import is_our_config
from allennlp_t5heads.commands.stock.config import checked_config
from allennlp_t5heads.files import stamp_of
from allennlp_t5heads.training.launch import train_run
from allennlp_t5heads.training.report import rounded, show
from allennlp_t5heads.training.run_folder import TRAINING_STATE, WEIGHTS, RunFolder

logger = logging.getLogger(__name__)

_FLAGS = ("recover", "force", "node_rank", "include_package", "dry_run", "file_friendly_logging")


def run(args: argparse.Namespace) -> None:
    params, folder = checked_config(args, writes_config=True), RunFolder(args.serialization_dir)
    flags = {flag: getattr(args, flag) for flag in _FLAGS}
    if not is_our_config(params.params):
        train.train_model(params, args.serialization_dir, **flags)
        return
    old_config = stamp_of(folder.folder / "config.json")
    try:
        train_run(params, args.serialization_dir, **flags)
    except (KeyboardInterrupt, SigTermReceived):
        is_old_run = args.force and stamp_of(folder.folder / "config.json") == old_config
        if folder.has_states() and not is_old_run:
            logger.info("To go on: %s", _recovery_command(args))
        raise
    if not args.dry_run:
        show("\n".join(["", *_results(folder), *_contents(folder)]))


def _recovery_command(args: argparse.Namespace) -> str:
    """With the run's own config, which needs no variables or overrides."""
    folder = args.serialization_dir
    words = ["allennlp", "train", str(Path(folder, "config.json")), "-s", folder, "--recover"]
    words += [f"--include-package={package}" for package in args.include_package]
    return shlex.join([*words, f"--node-rank={args.node_rank}"] if args.node_rank else words)


def _results(run: RunFolder) -> Iterator[str]:
    metrics = run.read_json("metrics.json")
    for prefix in ("best_validation_", "test_"):
        scores = {key[len(prefix) :]: metrics[key] for key in metrics if key.startswith(prefix)}
        if scores:
            label = "Test" if prefix == "test_" else f"Best epoch: {metrics['best_epoch'] + 1}"
            listed = ", ".join(f"{name} {rounded(name, score)}" for name, score in scores.items())
            yield f"{label} ({listed})."


def _contents(run: RunFolder) -> Iterator[str]:
    def size(pattern: str) -> str:
        return options.size(sum(file.stat().st_size for file in run.folder.glob(pattern)))

    archive, states = run.folder / "model.tar.gz", f"{TRAINING_STATE}_*.th"
    curves = run.folder / "curves.png"
    yield f"Wrote {archive} ({size(archive.name)})" + (
        f" and {curves}." if curves.exists() else "."
    )
    if run.has_states():
        yield (
            f"The folder also holds {size(f'{WEIGHTS}_*.th')} of checkpoints for averaging, "
            f"and {size(states)} that only --recover needs.\n"
            f"Free the latter: rm {shlex.quote(str(run.folder))}/{states}"
        )
    yield f"Try it: allennlp t5heads generate {shlex.quote(str(archive))} INPUT.txt"
