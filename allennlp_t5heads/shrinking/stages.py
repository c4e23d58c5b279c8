"""`shrink` from end to end: ask the original, resize it, train the result, and compare the two."""

import hashlib
import json
import logging
import time
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional

import torch
from allennlp.common import Params
from allennlp.common.params import with_overrides
from allennlp.models.archival import Archive
from tqdm import tqdm

from allennlp_t5heads.checkpoints import Checkpoint, open_model, read_checkpoint, write_archive
from allennlp_t5heads.data.lessons import SUFFIX, Lesson, as_lines, read_lessons
from allennlp_t5heads.data.pairs import Pair
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.evaluation import compare_models
from allennlp_t5heads.files import write_json, write_whole
from allennlp_t5heads.metrics.comparison import Comparison
from allennlp_t5heads.predictor import T5HeadsPredictor
from allennlp_t5heads.shrinking import teaching
from allennlp_t5heads.shrinking.timing import SizeTimer, has_labels, texts_a_second
from allennlp_t5heads.surgery.examples import Examples, reader_of
from allennlp_t5heads.surgery.resizing import check_head_sizes, with_head_sizes
from allennlp_t5heads.surgery.thinning import Sizes, resize_layers
from allennlp_t5heads.tokenization.trimming import is_trimmable, trimmable_model
from allennlp_t5heads.training.config_checks import check_training
from allennlp_t5heads.training.launch import train_run
from allennlp_t5heads.training.replacing import replacing
from allennlp_t5heads.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

# New sources help more than a second pass, so the teacher leaves time for about one.
_TEACHERS_SHARE = 1 / 3
_SPARE = 0.02  # of the minutes, for the program to start and end in
# A step takes the sources that the teacher answers in a share of the time: (share, least, most).
_COUNTS = {
    "timed": (0.005, 8, 64),
    "validation": (0.01, 16, 128),
    "calibration": (0.016, 64, 512),
    "held out": (0.025, 32, 400),
    "between saves": (0.02, 16, 1024),
}
_FIRST_TIMED = 16
_SINGLY = 4  # One of the timed texts in so many is also timed alone.
_TRAINING_COST = 2.0  # of a source, in the teacher's times for it; roughly so at usual sizes
_MANY_PASSES = 3  # past which the sources are learnt by heart
_LARGE_LOSS = 0.05  # of a score against real targets
_LARGE_DISTANCE = 0.4  # of a score against the original's answers, where other wordings count
_CONFIG, _PROGRESS = "config.json", "teaching/progress.json"


class Order(NamedTuple):
    """What the user asked for. A recovered run must be asked the same."""

    model: str
    data: Any
    minutes: float
    speedup: Optional[float]
    sizes: List[Optional[int]]  # as in `Sizes`
    head_sizes: List[Optional[int]]  # of queries and keys, and of values
    trim: bool
    refit: bool
    prefix: Optional[str]
    beam_size: Optional[int]
    reader: Dict[str, Any]
    devices: List[int]
    overrides: Dict[str, Any]


class Outcome(NamedTuple):
    sizes: Sizes
    vocab_sizes: List[int]  # of the original and of the result, as are the next two
    parameters: List[int]
    precision: str  # in which both were timed and scored
    speeds: Dict[str, List[float]]  # texts a second, for "batch" and "one"
    comparison: Comparison
    targets_are_outputs: bool
    passes: float
    remedy: Optional[str]  # if the loss is large: "sources", "minutes" or "size"


class Shrinking:
    def __init__(self, order: Order, folder: Path) -> None:
        self._began = time.monotonic()
        self.order, self.run, own = order, RunFolder(folder), folder.resolve() / "teaching"
        self._paths = {
            "student": own / "resized.tar.gz",
            **{name: own / (name + SUFFIX) for name in ("train", "validation")},
        }
        self._answers = own / f"answers{SUFFIX}"  # in the original's ids
        self._held_out = own / "held_out.jsonl"
        self._progress: Dict[str, Any] = {"order": order._asdict(), "seconds": 0.0}

    def train(self, recover: bool, force: bool, **flags: Any) -> None:
        """`flags` go to AllenNLP's `train_model`."""
        if recover and force:
            raise InputError("--recover keeps a run and --force deletes it. Give only one of them.")
        if not (recover and self._recall() and (self.run.folder / _CONFIG).exists()):
            self._prepare(recover, force)
        train_run(Params(self.run.read_json(_CONFIG)), self.run.folder, recover=True, **flags)

    @property
    def can_recover(self) -> bool:
        """Until then, the folder is empty or still holds an earlier run."""
        return "answered" in self._progress

    def _recall(self) -> bool:
        """False if the config must be written again."""
        saved, asked = self.run.read_json(_PROGRESS), self._progress["order"]
        if not saved:
            raise InputError(f"{self.run.folder} holds no run of `shrink` to recover.")
        is_same = saved["order"]["overrides"] == asked["overrides"]
        if not (self.run.points() or (self.run.folder / "model.tar.gz").exists()):
            saved["order"]["overrides"] = asked["overrides"]  # No answer depends on them.
        for key in asked:
            if saved["order"].get(key) != asked[key]:
                raise InputError(
                    f"This run began with {saved['order'].get(key)!r} as its {key}, which cannot "
                    "change in recovery. Give the same command again, with --recover."
                )
        self._progress, self._began = saved, self._began - saved["seconds"]
        return is_same

    def _prepare(self, recover: bool, force: bool) -> None:
        """Whatever can be refused is refused before the folder is emptied and the teacher asked."""
        order = self.order
        original = read_checkpoint(order.model, lazy=True).with_prefix(order.prefix)
        self._progress["parameters"] = original.num_parameters
        began, teacher = self._spent(), self._predictor(self._open(order.model))
        opening = self._spent() - began
        teacher.reader = reader_of(original, order.reader).for_prediction()
        Sizes.of(original.geometry, *order.sizes)
        check_head_sizes(original, *order.head_sizes)
        if order.trim:
            trimmable_model(original.tokenizer)
        # To try `-o`, a config needs the right keys but not their numbers, so no weight is read.
        hollow = original.replace(weights=dict.fromkeys(original.weights, torch.ones(1)))
        check_training(self._config(hollow, teacher, seconds=1.0, longest=1, dropout=False))
        held_out, validation, sources = teaching.read_sources(teacher.reader, order.data)
        self._require_same_data([*held_out, *validation, *sources])
        with self.run.locked():
            if not (recover or force):
                self.run.require_empty()
            if not recover:
                files = self._plan(original, teacher, held_out, validation, opening)
                with replacing(self.run.folder) if force else nullcontext():
                    for path, content in files.items():
                        write_whole(path, content)
                    self._save()
            self._ask(teacher, sources)
            config = self._write_course(original, teacher, sources)
            write_json(self.run.folder / _CONFIG, config)
            self._save()

    def _require_same_data(self, pairs: List[Pair]) -> None:
        digest = hashlib.sha256()
        for pair in pairs:
            digest.update(json.dumps([pair.part, pair.source, pair.references]).encode())
        if self._progress.setdefault("data", digest.hexdigest()) != digest.hexdigest():
            raise InputError(
                "The data has changed since this run began, so its answers no longer fit. Put the "
                "old data back, or start again with --force in place of --recover."
            )

    def _write_course(
        self, original: Checkpoint, teacher: T5HeadsPredictor, sources: List[Pair]
    ) -> Dict[str, Any]:
        """Write the student and its lessons, and return the config that trains it on them."""
        order, progress = self.order, self._progress
        answers = list(read_lessons(self._answers))
        checks, lessons = answers[: progress["checks"]], answers[progress["checks"] :]
        a_pass = _TRAINING_COST * progress["source_seconds"] * progress["answered"]
        repeats = self._left() * len(order.devices) > _MANY_PASSES * a_pass
        if repeats and not has_labels(original):  # Only now are targets better than one more pass.
            lessons += teaching.own_lessons(teacher.reader, [p for p in sources if p.references])
        student = self._student(original, teacher, checks, lessons)
        for name, own in {"validation": checks, "train": lessons}.items():
            write_whole(self._paths[name], as_lines(teaching.renumbered(own, original, student)))
        seconds = max(self._left(), 1e-3)
        if seconds < 6 * order.minutes:
            logger.warning("Hardly any time is left to train in. Give more --minutes.")
        logger.info(f"Teaching {len(lessons):,} examples for {seconds / 60:.1f} minutes.")
        longest = max(len(ids) for lesson in lessons for ids in lesson[:2])
        return self._config(student, teacher, seconds=seconds, longest=longest, dropout=repeats)

    def _config(
        self, student: Checkpoint, teacher: T5HeadsPredictor, **course: Any
    ) -> Dict[str, Any]:
        order = self.order
        config = teaching.teaching_config(student, self._paths, order.devices, **course)
        config["model"]["metrics"] = _metrics(teacher)
        config["model"]["beam_search"] = teaching.search_block(student, teacher, order.beam_size)
        try:
            return with_overrides(config, order.overrides)
        except ValueError as error:
            raise InputError(f"-o names a key that the run's config lacks: {error}") from error

    def _student(
        self,
        original: Checkpoint,
        teacher: T5HeadsPredictor,
        checks: List[Lesson],
        lessons: List[Lesson],
    ) -> Checkpoint:
        """The untrained smaller model, as its archive holds it."""
        order, start, sizes = self.order, original, self.order.sizes
        may_trim = order.speedup and is_trimmable(original.tokenizer)
        if self._progress["must_trim"] or (may_trim and teaching.show_every_token(lessons)):
            start = teaching.trimmed(original, checks + lessons)
            logger.info(f"The lessons need {start.geometry.vocab_size:,} tokens, so the rest go.")
        if order.speedup:
            timer = SizeTimer(start, teacher.model, checks[: self._count("timed")], original)
            sizes = list(timer.sizes_for(order.speedup))
        few = teaching.renumbered(lessons[: self._count("calibration")], original, start)
        examples = Examples.of_ids(start, [lesson[:2] for lesson in few], teacher.model.t5.device)
        logger.info("Resizing to %s.", Sizes.of(start.geometry, *sizes))
        student = resize_layers(start, examples, *sizes, refit=order.refit)
        student = with_head_sizes(student, examples, *order.head_sizes)
        write_archive(student, self._paths["student"], force=True)
        return read_checkpoint(self._paths["student"])

    def _plan(
        self,
        original: Checkpoint,
        teacher: T5HeadsPredictor,
        held_out: List[Pair],
        validation: List[Pair],
        opening: float,
    ) -> Dict[Path, bytes]:
        """Answer the sources that are kept apart, share out the time, and return the files."""
        teacher.generate(validation[:1])  # The engine makes its copies of the weights.
        speeds = texts_a_second([teacher], validation[:_FIRST_TIMED], singles=1, repeats=1)
        (batch,), (one,) = speeds.values()
        self._progress["source_seconds"] = 1 / batch
        held_out = held_out[: self._count("held out")]
        validation, timed = validation[: self._count("validation")], self._count("timed")
        checks = teaching.lessons_for(teacher, validation, teacher.model.precision)
        must_trim = self._must_trim(original, teacher, checks[:timed])
        lines, uses_answers = teaching.held_out_lines(teacher, held_out)
        # The student is saved. Both models load again, answer and score, and are timed twice.
        answers = 4 * (len(held_out) + timed) + 2 * len(validation)
        self._progress["closing"] = 8 * opening + answers / batch + 4 * timed / _SINGLY / one
        first_lines = as_lines(checks)
        self._progress.update(
            targets_are_outputs=uses_answers,
            deadline=self._spent() + _TEACHERS_SHARE * self._left(),
            must_trim=must_trim,
            checks=len(checks),
            answered=0,
            bytes=len(first_lines),
        )
        return {self._answers: first_lines, self._held_out: lines}

    def _must_trim(
        self, original: Checkpoint, teacher: T5HeadsPredictor, lessons: List[Lesson]
    ) -> bool:
        """If asked, or if the speed needs it. One that is out of reach is refused this early."""
        wanted = self.order.speedup
        if not wanted:
            return self.order.trim
        for trims in sorted({self.order.trim, is_trimmable(original.tokenizer)}):
            start = teaching.trimmed(original, lessons) if trims else original
            timer = SizeTimer(start, teacher.model, lessons, original)
            most = timer.speedup(timer.steps[-1])
            if most >= wanted:
                return trims
        raise InputError(
            f"--speedup is {wanted:g}, but even {timer.steps[-1]} is only {most:.1f} times as "
            "fast here. Ask for less."
        )

    def _ask(self, teacher: T5HeadsPredictor, sources: List[Pair]) -> None:
        """Go on from the last saved answer, until the sources or the time run out."""
        progress, count = self._progress, self._count("between saves")
        progress["sources"] = len(sources)
        unknown = sum(not teaching.has_label(teacher, pair) for pair in sources)
        is_short = unknown * progress["source_seconds"] > progress["deadline"]
        precision = teacher.model.precision
        if is_short and precision == "float32" and teacher.kernels != "torch":
            logger.info("The original answers in int8, so that the time suffices for more sources.")
            precision = "int8"
        bar = tqdm(None, "Answers", len(sources), False, initial=progress["answered"], disable=None)
        with self._answers.open("ab") as file, bar:
            file.truncate(progress["bytes"])  # A kill may have left half a line.
            for start in range(progress["answered"], len(sources), count):
                if self._spent() > progress["deadline"] and start >= self._count("calibration"):
                    logger.info(f"The time sufficed for {start:,} of the {len(sources):,} sources.")
                    return
                chunk = sources[start : start + count]
                size = progress["bytes"] + file.write(
                    as_lines(teaching.lessons_for(teacher, chunk, precision))
                )
                file.flush()
                self._save(answered=start + len(chunk), bytes=size)
                bar.update(len(chunk))

    def outcome(self) -> Outcome:
        """Both models on the sources that were held out."""
        name, data = self.run.folder / "model.tar.gz", str(self._held_out)
        first = self._open(self.order.model)
        archives = [first, self._open(name, {"model.precision": first.model.precision})]
        reader = archives[1].validation_dataset_reader.with_every_part(**teaching.HELD_OUT_LAYOUT)
        # One task and one layout for both, but each its own tokenizer.
        readers = T5HeadsReader(self.order.model, **reader.keys).for_evaluation(), reader
        first, second = (a._replace(validation_dataset_reader=r) for a, r in zip(archives, readers))
        comparison = compare_models(first, second, data, second.model.scorer.names)
        predictors = [self._predictor(first), self._predictor(second)]
        texts = list(islice(predictors[0].reader.pairs(data), self._count("timed")))
        progress, metrics = self._progress, self.run.read_json("metrics.json")
        passes = metrics.get("passes", 0.0)
        remedy = None
        if is_large(comparison, progress["targets_are_outputs"]):
            losses = metrics["training_loss"], metrics["validation_loss"]
            remedy = best_remedy(passes * progress["answered"] / progress["sources"], *losses)
        return Outcome(
            Sizes.of(second.model.t5.geometry),
            [each.model.t5.geometry.vocab_size for each in archives],
            [progress["parameters"], read_checkpoint(name, lazy=True).num_parameters],
            first.model.precision,
            texts_a_second(predictors, texts, max(len(texts) // _SINGLY, 1)),
            comparison,
            progress["targets_are_outputs"],
            passes,
            remedy,
        )

    def _open(self, name: Any, overrides: Optional[Dict[str, Any]] = None) -> Archive:
        """Without sampling, under which a model would not even agree with itself."""
        archive = open_model(name, self.order.devices[0], overrides or {})
        settings = archive.model.search_settings
        settings.options = settings.under({"beam_size": self.order.beam_size, "n_best": 1})
        settings.options = settings.options.unsampled()
        return archive

    @staticmethod
    def _predictor(archive: Archive) -> T5HeadsPredictor:
        return T5HeadsPredictor(archive.model, archive.validation_dataset_reader)

    def _count(self, step: str) -> int:
        share, least, most = _COUNTS[step]
        affordable = share * 60 * self.order.minutes / self._progress["source_seconds"]
        return min(max(int(affordable), least), most)

    def _left(self) -> float:
        """Seconds until training must end."""
        return 60 * self.order.minutes * (1 - _SPARE) - self._progress["closing"] - self._spent()

    def _spent(self) -> float:
        return time.monotonic() - self._began

    def _save(self, **news: Any) -> None:
        self._progress.update(news, seconds=self._spent())
        write_json(self.run.folder / _PROGRESS, self._progress)


def _metrics(teacher: T5HeadsPredictor) -> List[str]:
    """The original's own. Without any, nothing would show how often the two agree."""
    default = ["accuracy"] if teacher.reader.task.target_labels else ["bleu", "chrf"]
    return teacher.model.scorer.names or default


def is_large(comparison: Comparison, targets_are_outputs: bool) -> bool:
    share = _LARGE_DISTANCE if targets_are_outputs else _LARGE_LOSS
    # A choice among labels has no other wordings.
    return any(
        first - second > (_LARGE_LOSS if name.endswith("accuracy") else share) * abs(first)
        for name, (first, second, *_) in comparison.scores.items()
        if not name.endswith("perplexity")
    )


def best_remedy(passes: float, training_loss: float, validation_loss: float) -> str:
    """`passes` counts over all of the user's sources, also those that had no answer in time."""
    if passes > 1 and validation_loss > 1.5 * training_loss:
        return "sources"
    return "minutes" if passes < _MANY_PASSES else "size"
