"""`allennlp evaluate`, which prints its scores and shows where a model fails."""

import argparse
import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Dict, List, Optional

from allennlp.common.params import parse_overrides
from allennlp.common.util import dump_metrics, prepare_environment
from allennlp.data import DataLoader
from allennlp.evaluation import Evaluator
from allennlp.evaluation.serializers import SimpleSerializer
from allennlp.models.archival import Archive

from allennlp_t5heads.analysis.confusions import confusion_figure, confusions_by_part
from allennlp_t5heads.checkpoints.stored_config import only_registered_parts
from allennlp_t5heads.commands.analysis_options import PLOT_SUFFIXES
from allennlp_t5heads.commands.options import as_flag
from allennlp_t5heads.commands.stock.shared import files_read, open_model, output_file
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.evaluation import limited_as_asked, progress, whole_loader
from allennlp_t5heads.metrics import Example, RunningMean
from allennlp_t5heads.model import T5HeadsModel
from allennlp_t5heads.training.config_checks import check_counts
from allennlp_t5heads.training.report import rounded

logger = logging.getLogger("allennlp.commands.evaluate")

Files = Dict[str, Path]  # by output flag

# For each output flag, the --auto-names that applies to it and the suffix that this gives.
_OUTPUTS = {
    "output_file": ("METRICS", ".outputs"),
    "predictions_output_file": ("PREDS", ".preds"),
    "examples_output_file": ("", ""),
    "plot": ("", ""),
}
_OUR_OUTPUTS = {"examples_output_file", "plot"}


class _ReadableSerializer(SimpleSerializer):
    """AllenNLP's own writes an escape for each letter beyond ASCII."""

    def __call__(self, *args: Any, **kwargs: Any) -> str:
        return json.dumps(json.loads(super().__call__(*args, **kwargs)), ensure_ascii=False)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    each = "(for T5-family models; with commas between them, one for each input)"
    parser.add_argument(
        "--examples-output-file",
        help=f"JSON lines with each example's id, texts, log-probability and label {each}",
    )
    parser.add_argument("--plot", help=f"a .png, .svg or .pdf of the labels' confusions {each}")


def run(args: argparse.Namespace) -> None:
    inputs = _data_paths(args.input_file)
    outputs = _output_names(args, inputs)
    if any(name.suffix.lower() not in PLOT_SUFFIXES for name in outputs.get("plot", ())):
        raise InputError(f"--plot {args.plot} must end in one of {', '.join(PLOT_SUFFIXES)}.")
    archive, overrides = open_model(args), parse_overrides(args.overrides, {})
    is_ours = isinstance(archive.model, T5HeadsModel)
    if is_ours:
        check_counts(archive.config)
        archive.model.scorer.check()
        archive = limited_as_asked(archive, overrides)
    elif outputs.keys() & _OUR_OUTPUTS:
        raise InputError("--examples-output-file and --plot need a model of type t5heads or t5.")
    prepare_environment(archive.config.duplicate())
    reads = files_read(args, archive, inputs)
    with only_registered_parts(args.archive_file, overrides), ExitStack() as all_claims:
        # Every name is claimed now, and each input's files appear as soon as it is scored.
        claims = [all_claims.enter_context(ExitStack()) for _ in inputs]
        files = [
            {flag: own.enter_context(output_file(outputs[flag][index], reads)) for flag in outputs}
            for index, own in enumerate(claims)
        ]
        for data_path, own, own_files in zip(inputs, claims, files):
            if is_ours and len(inputs) > 1:
                print(f"{data_path}:")
            with own:
                (_score_ours if is_ours else _score_other)(args, archive, data_path, own_files)
    logger.info("Finished evaluating.")


def _score_ours(args: argparse.Namespace, archive: Archive, data_path: Any, files: Files) -> None:
    scorer = archive.model.scorer
    loader = whole_loader(archive, data_path, args.batch_size, parse_overrides(args.overrides, {}))
    metadata = (instance.fields.get("metadata", {}) for instance in loader.iter_instances())
    if "plot" in files and not any(about.get("labels") for about in metadata):
        raise InputError("--plot draws confusions between labels. Set the reader's target_labels.")
    scorer.needs_predictions |= bool(files.keys() & _OUR_OUTPUTS)
    scorer.check_targets(loader)
    loss = RunningMean()  # AllenNLP's is a mean of batches, and so depends on their size.
    counted = 0

    def add_loss(module: Any, inputs: Any, output: Dict[str, Any]) -> None:
        nonlocal counted
        tokens = sum(example.tokens for example in scorer.examples[counted:])
        loss.add(output.get("loss", 0) * tokens, tokens)
        counted = len(scorer.examples)

    with progress(archive.model, loader), archive.model.register_forward_hook(add_loss):
        scores = _evaluate(args, archive, loader, files)
    if counted and not args.batch_weight_key:
        scores["loss"] = loss.get()
    dump_metrics(files.get("output_file"), scores, log=True)

    confusions = confusions_by_part(scorer.scored if scorer.needs_predictions else [])
    for part, own in confusions.items():
        print(f"{part}:\n{own.table()}\n" if part else f"{own.table()}\n")
    width = max(map(len, scores), default=0)
    for name, score in scores.items():
        signature = scorer.signatures.get(name, "")
        print(f"{name:<{width}}  {rounded(name, score):>8}  {signature}".rstrip())
    if "plot" in files:
        confusion_figure(confusions).savefig(files["plot"], dpi=100, bbox_inches="tight")
    if "examples_output_file" in files:
        with open(files["examples_output_file"], "w", encoding="utf-8") as file:
            for number, example in enumerate(scorer.scored, 1):
                print(json.dumps(_record(example, number), ensure_ascii=False), file=file)


def _record(example: Example, number: int) -> Dict[str, Any]:
    about, fields = example.about, dict(example.about.get("carried") or {})
    labels = ("label", "predicted_label") if about.get("labels") else ()
    return {
        "id": fields.pop("id", about.get("line") or number),
        "part": example.part,
        "source": example.source,
        "prediction": example.prediction,
        "references": example.references,
        "log_prob": example.log_prob,
        "tokens": example.tokens,
        **{key: about.get(key) for key in labels},
        "source_truncated": about.get("source_truncated", False),
        "fields": fields,
    }


def _score_other(args: argparse.Namespace, archive: Archive, data_path: Any, files: Files) -> None:
    config = archive.config.duplicate()
    keys = config.get("validation_data_loader", None) or config["data_loader"]
    if args.batch_size:
        keys.pop("batch_sampler", None)  # AllenNLP refuses a batch size beside a sampler.
        keys["batch_size"] = args.batch_size
    reader, model = archive.validation_dataset_reader, archive.model
    loader = DataLoader.from_params(keys, reader=reader, data_path=data_path)
    if args.extend_vocab:
        model.vocab.extend_from_instances(loader.iter_instances())
        model.extend_embedder_vocab(json.loads(args.embedding_sources_mapping or "{}"))
    loader.index_with(model.vocab)
    dump_metrics(files.get("output_file"), _evaluate(args, archive, loader, files), log=True)


def _evaluate(
    args: argparse.Namespace, archive: Archive, loader: DataLoader, files: Files
) -> Dict[str, Any]:
    keys = archive.config.duplicate().pop("evaluation", {})
    keys["cuda_device"] = args.cuda_device
    evaluator = Evaluator.from_params(keys)
    if type(evaluator.batch_serializer) is SimpleSerializer:
        evaluator.batch_serializer = _ReadableSerializer()
    return evaluator(
        archive.model.eval(),
        loader,
        args.batch_weight_key,
        predictions_output_file=files.get("predictions_output_file"),
    )


def _data_paths(argument: str) -> List[Any]:
    """AllenNLP takes JSON values or plain paths, with commas between them."""
    try:
        return json.loads(f"[{argument}]")
    except ValueError:
        return argument.split(",")


def _output_names(args: argparse.Namespace, inputs: List[Any]) -> Dict[str, List[Path]]:
    """For each output flag that was given, one file for each input."""
    outputs = {}
    for flag, (kind, suffix) in _OUTPUTS.items():
        given: Optional[str] = getattr(args, flag)
        if given is None:
            continue
        names = [Path(name) for name in given.split(",")]
        if suffix and args.auto_names in (kind, "ALL"):
            names = [Path(path).with_suffix(suffix) for path in inputs if isinstance(path, str)]
        if len(names) != len(inputs):
            raise InputError(f"{as_flag(flag)} needs one name for each input file.")
        outputs[flag] = names
    files = [n.resolve() for names in outputs.values() for n in names if not n.is_char_device()]
    if len(set(files)) < len(files):
        raise InputError("Two outputs have the same name. Give each its own.")
    return outputs
