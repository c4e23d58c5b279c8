"""Score two models on the same data, and tell whether they differ by more than chance.

Each difference is the second's score less the first's, with a paired bootstrap's 95% interval.
"""

import argparse
import logging

from allennlp.common.params import parse_overrides
from allennlp.models.archival import Archive

from allennlp_t5heads.checkpoints import open_model
from allennlp_t5heads.commands import options
from allennlp_t5heads.compat.devices import require_device
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.evaluation import compare_models, limited_as_asked
from allennlp_t5heads.metrics.comparison import SAMPLES, SEED
from allennlp_t5heads.metrics.measures import MEASURES
from allennlp_t5heads.task import Task

logger = logging.getLogger(__name__)

_SAMPLES = range(100, 100_001)  # Fewer cannot place the ends of the interval.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("first", "second"):
        parser.add_argument(name, metavar=name.upper(), help="a hub name, a folder or an archive")
    parser.add_argument("data", metavar="DATA", help="sources and targets, as `evaluate` takes")
    parser.add_argument(
        "--metrics",
        nargs="*",
        choices=list(MEASURES),
        metavar="NAME",
        help=f"any of {', '.join(MEASURES)}, beside perplexity (default = both models' own)",
    )
    parser.add_argument("--prefix", help="text to put before each source, for both models")
    parser.add_argument("-o", "--overrides", default="", help="config keys as JSON, for both")
    parser.add_argument(
        "--samples", type=int, default=SAMPLES, metavar="N", help="how many the bootstrap draws"
    )
    parser.add_argument("--seed", type=int, default=SEED, metavar="N", help="of the bootstrap")
    parser.add_argument("--batch-size", type=options.positive, metavar="N", help="rows at a time")
    options.add_device(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.samples not in _SAMPLES or args.seed < 0:
        raise InputError("--samples must be from 100 to 100,000, and --seed at least 0.")
    require_device(args.cuda_device)
    first, second = _open(args, args.first), _open(args, args.second)
    first, second = _completed(first, args.first, second), _completed(second, args.second, first)
    found = compare_models(
        first, second, args.data, args.metrics, args.batch_size, args.samples, args.seed
    )
    scores = {name: difference._asdict() for name, difference in found.scores.items()}
    options.print_report(
        args, scores, f"first:  {args.first}\nsecond: {args.second}\n\n{found.table()}"
    )


def _open(args: argparse.Namespace, name: str) -> Archive:
    overrides = parse_overrides(args.overrides, {})
    if any("data_loader" in key for key in overrides):
        raise InputError("compare reads every row in order, with no loader. Use --batch-size.")
    if args.prefix is not None:
        overrides["dataset_reader.source_prefix"] = args.prefix
    return limited_as_asked(open_model(name, args.cuda_device, overrides), overrides)


def _completed(archive: Archive, name: str, other: Archive) -> Archive:
    """A model that no run wrote knows nothing of the data's fields, and perhaps has no task."""
    if "train_data_path" in archive.config:
        return archive
    own, theirs = archive.validation_dataset_reader.task, other.validation_dataset_reader
    keys = getattr(theirs, "keys", None) or Task().under_config(other.config.params).to_json()
    is_trained = "train_data_path" in other.config
    if own == Task() and (is_trained or theirs.task != Task()):
        logger.info("%s has no task, so it takes the other's, with its scores and search.", name)
        for setting in ("search_settings", "scorer", "keep_sentinels"):
            setattr(archive.model, setting, getattr(other.model, setting))
    elif is_trained:
        keys = own.stated_in({"dataset_reader": keys})["dataset_reader"]
    else:
        return archive
    reader = T5HeadsReader(name, **keys).for_evaluation()
    return archive._replace(validation_dataset_reader=reader)
