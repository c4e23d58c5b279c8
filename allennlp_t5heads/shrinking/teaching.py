"""The original as a teacher: its answers, and the config that trains a smaller model on them."""

import json
import logging
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence, Tuple

import torch
from more_itertools import partition

from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.checkpoints.vocabulary import trim
from allennlp_t5heads.data.lessons import Lesson
from allennlp_t5heads.data.lines import excerpt
from allennlp_t5heads.data.pairs import Pair
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.decoding.options import ALLENNLPS
from allennlp_t5heads.decoding.scheduler import Scheduler
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.predictor import T5HeadsPredictor
from allennlp_t5heads.surgery.examples import reader_keys_of, sample
from allennlp_t5heads.task import SAMPLING

logger = logging.getLogger(__name__)

# How the held-out file is laid out, whatever the model's own reader expects.
HELD_OUT_LAYOUT = {
    **dict.fromkeys(["source_suffix", "target_suffix", "quoting", "sheet", "span_corruption"]),
    "source_field": "whole source",
    "target_field": "target",
    "encoding": "utf-8",
}

_MOST_SOURCES = 1_000_000
_LEAST_SOURCES, _ENOUGH_SOURCES, _ENOUGH_FOR_A_LABEL = 20, 10_000, 30
_HELD_OUT, _VALIDATION = 400, 128  # at most, and no more than a tenth of the sources each
_MOST_WITH_NEW_TOKENS = 0.1  # of the texts, for a vocabulary to be trimmed unasked
_SLOTS = 64
_EPOCHS = 4
_BATCH_TOKENS, _GPU_BATCH_TOKENS = 512, 2048
_RATE = 0.01  # of each tensor's root mean square, since T5's differ a hundredfold
_LEAST_SCALE = 0.01  # A bias may start at 0.
_FROZEN = "token_embeddings|lm_head"
_KEPT_MODEL_KEYS = ("bleu_tokenizer", "rouge_stemming", "keep_sentinels")


def read_sources(reader: T5HeadsReader, data: Any) -> Tuple[List[Pair], List[Pair], List[Pair]]:
    """Different sources in a fixed random order: to hold out, to validate on, and to teach."""
    different: Dict[Any, Pair] = {}
    for pair in sample((p for p in reader.pairs(data) if p.source.strip()), _MOST_SOURCES):
        labels = reader.task.part(pair.part).label_texts
        if labels and not set(pair.references) <= set(labels):
            raise InputError(
                f"{pair.path}, line {pair.line}: the target {excerpt(pair.references[0])} is not "
                "one of the model's labels. Correct it, or leave it empty."
            )
        first = different.get((pair.part, pair.source), pair)
        references = list(dict.fromkeys(first.references + pair.references))
        different[pair.part, pair.source] = first._replace(references=references)
    pairs, labels = list(different.values()), reader.task.label_texts
    enough = _ENOUGH_FOR_A_LABEL * len(labels) or _ENOUGH_SOURCES
    advice = f"{len(pairs):,} different source(s). Give {enough:,} or more; they need no targets."
    if len(pairs) < _LEAST_SOURCES:
        raise InputError(f"Too little data to teach with: {advice}")
    if len(pairs) < enough:
        logger.warning("Expect a large loss, as the data has only %s", advice)
    held_out = min(_HELD_OUT, len(pairs) // 10)
    apart = held_out + min(_VALIDATION, len(pairs) // 10)
    return pairs[:held_out], pairs[held_out:apart], pairs[apart:]


def has_label(teacher: T5HeadsPredictor, pair: Pair) -> bool:
    """A label that the data gives is right where the teacher may be wrong, and costs no time."""
    return bool(pair.references and teacher.reader.task.part(pair.part).target_labels)


def lessons_for(teacher: T5HeadsPredictor, pairs: Sequence[Pair], precision: str) -> List[Lesson]:
    """The teacher's greedy answers, one for each sentence where the task splits a source."""
    model = teacher.model
    unknown, known = map(list, partition(partial(has_label, teacher), pairs))
    options = model.search_options(beam_size=1, n_best=1, batch_size=_SLOTS)
    asked = zip(unknown, teacher.questions(unknown, options))
    rows = [(pair, request) for pair, question in asked for request in question.requests]
    scheduler = Scheduler(model.t5, model.tokenizer, precision, _SLOTS)
    outputs = [found[0] for found in scheduler.run([request for _, request in rows])]
    # An answer that never ended would teach the smaller model to run on as well.
    most_end = 2 * sum(output.truncated for output in outputs) < len(outputs)
    return own_lessons(teacher.reader, known) + [
        Lesson(list(request.source), output.tokens, pair.source, output.text, pair.part)
        for (pair, request), output in zip(rows, outputs)
        if not (most_end and output.truncated)
    ]


def own_lessons(reader: T5HeadsReader, pairs: Sequence[Pair]) -> List[Lesson]:
    """The data's own targets."""
    return [
        Lesson(source, target, pair.source, pair.references[0], pair.part)
        for pair, source, target in zip(
            pairs, reader.encode_sources(pairs), reader.target_ids(pairs)
        )
    ]


def show_every_token(lessons: Sequence[Lesson]) -> bool:
    """Whether new texts will seldom need a token that trimming to these lessons would remove.

    They hold such a token about as often as a lesson holds one that no other does (Good, 1953).
    """
    tokens = [{*lesson.source_ids, *lesson.target_ids} for lesson in lessons]
    counts = Counter(token for own in tokens for token in own)
    alone = sum(any(counts[token] == 1 for token in own) for own in tokens)
    return alone < _MOST_WITH_NEW_TOKENS * len(lessons)


def trimmed(original: Checkpoint, lessons: Sequence[Lesson]) -> Checkpoint:
    return trim(original, {token for lesson in lessons for ids in lesson[:2] for token in ids})


def renumbered(lessons: Sequence[Lesson], old: Checkpoint, new: Checkpoint) -> List[Lesson]:
    """The lessons in the ids of `new`, which has all of their tokens."""
    tokens, ids = old.tokenizer.spec.tokens, new.tokenizer.spec.ids
    if len(tokens) == len(new.tokenizer.spec.tokens):
        return list(lessons)

    def anew(old_ids: List[int]) -> List[int]:
        return [ids[tokens[index]] for index in old_ids]

    return [
        each._replace(source_ids=anew(each.source_ids), target_ids=anew(each.target_ids))
        for each in lessons
    ]


def held_out_lines(teacher: T5HeadsPredictor, pairs: List[Pair]) -> Tuple[bytes, bool]:
    """JSON Lines to compare on, and whether the teacher's answers stand in for their targets."""
    complete, task = [pair for pair in pairs if pair.references], teacher.reader.task
    uses_answers = 2 * len(complete) < len(pairs)
    if uses_answers:
        answers = zip(pairs, teacher.generate(pairs))
        complete = [pair._replace(references=[text]) for pair, text in answers if text.strip()]
    if not complete:
        raise InputError("The model's answers to these sources are empty. Does it need --prefix?")
    lines = []
    for pair in complete:
        stored = {text: key for key, text in (task.part(pair.part).target_labels or {}).items()}
        record = {
            "whole source": pair.source,
            "target": [stored.get(text, text) for text in pair.references],
            **({"part": pair.part} if pair.part and task.parts else {}),
            **({"choices": pair.choices} if pair.choices else {}),
            **({"target_prefix": pair.target_prefix} if pair.target_prefix else {}),
            **(pair.grammar or {}),
        }
        lines.append(json.dumps(record) + "\n")
    return "".join(lines).encode(), uses_answers


def search_block(
    student: Checkpoint, teacher: T5HeadsPredictor, beam_size: Optional[int]
) -> Dict[str, Any]:
    """The original's `beam_search`, but for a `beam_size` that the user gave."""
    old = student.config.get("model", {})
    block = dict(old.get("beam_search") or {})
    if old.get("type") == "t5":  # Its defaults are not ours.
        block.update({name: getattr(teacher.model.options, name) for name in ALLENNLPS})
        block.setdefault("final_sequence_scorer", {"type": "sequence-log-prob"})
    if beam_size and beam_size > 1:
        block = {key: block[key] for key in block if key not in (*SAMPLING, "sampler")}
    return {**block, "beam_size": beam_size} if beam_size else block


def teaching_config(
    student: Checkpoint,
    paths: Dict[str, Path],
    devices: List[int],
    seconds: float,
    longest: int,
    dropout: bool,
) -> Dict[str, Any]:
    """`paths` has the `student`'s archive, and the lessons to `train` on and for `validation`."""
    name, old = str(paths["student"]), student.config.get("model", {})
    rates = [
        [[rf"(^|\.)t5\.{re.escape(key)}$"], {"lr": _RATE * max(_scale(tensor), _LEAST_SCALE)}]
        for key, tensor in student.weights.items()
        if not re.search(_FROZEN, key)
    ]
    tokens = max(_GPU_BATCH_TOKENS if devices[0] >= 0 else _BATCH_TOKENS, longest)
    keys = ["source_tokens", "target_tokens"]
    is_distributed = len(devices) > 1
    # Processes would not agree on the time.
    saves = {"save_every_num_batches": 1000} if is_distributed else {"save_every_num_seconds": 300}
    config = {
        "train_data_path": str(paths["train"]),
        "validation_data_path": str(paths["validation"]),
        "dataset_reader": {**reader_keys_of(student), "type": "t5heads", "model_name": name},
        "model": {
            **{key: old[key] for key in _KEPT_MODEL_KEYS if key in old},
            "type": "t5heads",
            "model_name": name,
            "module": {} if dropout else {"dropout": 0.0},
        },
        "data_loader": {
            "batch_sampler": {
                "type": "max_tokens_sampler",
                "max_tokens": tokens,
                "sorting_keys": keys,
            }
        },
        "validation_data_loader": {"batch_size": 32, "shuffle": False},
        "trainer": {
            **({} if is_distributed else {"cuda_device": devices[0]}),
            "num_epochs": _EPOCHS,
            "no_grad": [_FROZEN],
            "optimizer": {
                "type": "t5heads_adamw",
                "betas": [0.9, 0.98],
                "weight_decay": 0.0,
                "parameter_groups": rates,
            },
            "grad_norm": 1.0,
            "validation_metric": "-perplexity",
            "checkpointer": {
                "type": "t5heads",
                "keep_most_recent_by_count": 2,
                "keep_from_best": 0,
                **saves,
            },
            "callbacks": [
                {"type": "t5heads_shortlist"},
                {"type": "t5heads_clock", "seconds": seconds},
                {"type": "t5heads_report", "examples": 3, "curves": True},
            ],
            "run_confidence_checks": False,
        },
        **({"distributed": {"cuda_devices": devices}} if is_distributed else {}),
    }
    return student.task.stated_in(config)


def _scale(tensor: torch.Tensor) -> float:
    return float(tensor.square().mean().sqrt())
