"""`allennlp train`, which ends by saying what the run holds, or how to go on after a stop."""

import argparse
import logging
import multiprocessing
import shlex
import signal
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Iterator, List

from allennlp.commands import train
from allennlp.common import Params
from allennlp.common.util import SigTermReceived

from allennlp_t5heads.commands import options
from allennlp_t5heads.commands.ownership import is_our_config
from allennlp_t5heads.commands.stock.config import checked_config
from allennlp_t5heads.training.report import rounded, show
from allennlp_t5heads.training.run_folder import TRAINING_STATE, WEIGHTS, RunFolder
from allennlp_t5heads.training.stopping import STOP_SIGNALS

logger = logging.getLogger(__name__)

_FLAGS = ("recover", "force", "node_rank", "include_package", "dry_run", "file_friendly_logging")


def run(args: argparse.Namespace) -> None:
    params, folder = checked_config(args), RunFolder(args.serialization_dir)
    flags = {flag: getattr(args, flag) for flag in _FLAGS}
    if not is_our_config(params.params):
        train.train_model(params, args.serialization_dir, **flags)
        return
    if args.recover and _is_finished_and_cleared(folder):
        logger.info("This run has already finished.")
    else:
        if args.recover:
            _keep_the_runs_report(params, folder)
        try:
            with _signals_passed_on() if "distributed" in params else nullcontext():
                train.train_model(params, args.serialization_dir, **flags)
        except (KeyboardInterrupt, SigTermReceived):
            if folder.folder.is_dir() and folder.points():
                logger.info("To go on: %s", _recovery_command(args))
            raise
    if not args.dry_run:
        show("\n".join(["", *_results(folder), *_contents(folder)]))


def _is_finished_and_cleared(run: RunFolder) -> bool:
    """With no state to resume from, recovery would train again over the finished model."""
    is_finished = all((run.folder / name).exists() for name in ("metrics.json", "model.tar.gz"))
    return is_finished and not any(run.folder.glob(f"{TRAINING_STATE}_*.th"))


def _keep_the_runs_report(params: Params, run: RunFolder) -> None:
    """A run that began without the shipped configs' report may be recovered with those configs."""
    saved = run.read_json("config.json").get("trainer", {}).get("callbacks")
    trainer = params.params.get("trainer", {})
    if saved == [c for c in trainer.get("callbacks") or [] if "t5heads_report" not in str(c)]:
        trainer["callbacks"] = saved


@contextmanager
def _signals_passed_on() -> Iterator[None]:
    """Have the training processes save and stop, and wait for them."""
    received: List[int] = []

    def pass_on(number: int, frame: Any) -> None:
        received.append(number)
        workers = multiprocessing.active_children()
        if not workers:
            raise SigTermReceived
        for worker in workers:
            worker.terminate()

    old_handlers = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        yield
    except Exception as error:
        # A worker's error arrives as the text of its traceback.
        if received or str(error).rstrip().endswith(SigTermReceived.__name__):
            raise (KeyboardInterrupt if signal.SIGINT in received else SigTermReceived) from None
        raise
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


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
    if any(run.folder.glob(states)):
        yield (
            f"The folder also holds {size(f'{WEIGHTS}_*.th')} of checkpoints for averaging, "
            f"and {size(states)} that only --recover needs.\n"
            f"Free the latter: rm {shlex.quote(str(run.folder))}/{states}"
        )
    yield f"Try it: allennlp t5heads generate {shlex.quote(str(archive))} INPUT.txt"
