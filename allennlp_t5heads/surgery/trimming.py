"""Trimming a vocabulary, with a trial of what that does to the answers on other texts."""

import math
from collections import Counter
from contextlib import suppress
from typing import Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from allennlp.common.util import int_to_device

from allennlp_t5heads.answers import Question, answers
from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.checkpoints.vocabulary import trim
from allennlp_t5heads.compat.devices import require_device
from allennlp_t5heads.data.pairs import Pair
from allennlp_t5heads.data.texts import read_texts
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.scheduler import Scheduler
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.surgery.examples import HELD_OUT, greedy_answers, reader_of, sample
from allennlp_t5heads.tokenization.trimming import trimmable_model, used_ids

MAX_UNSEEN = 64


class Trial(NamedTuple):
    held_out_pairs: int
    answers_changed: int
    perplexity_before: float  # both for each of the targets' old tokens, so that they compare
    perplexity_after: float
    tokens_before: int  # of the sources and targets
    tokens_after: int
    example: Optional[Dict[str, str]]  # a source, with its answer before and after


def trim_and_try(
    whole: Checkpoint,
    texts: Iterable[str],
    paths: Sequence[str],
    encoding: str,
    all_scripts: bool,
    max_pairs: int,
    cuda_device: int,
) -> Tuple[Checkpoint, int, Trial]:
    """`whole` trimmed to all `texts`, which are those of `paths`, and how many tokens they use.

    The trial is of a second trim, which leaves out the rows that it is measured on.
    """
    trimmable_model(whole.tokenizer)  # refuses before any text is read
    require_device(cuda_device)
    pairs = _unseen_pairs(whole, paths, encoding, max_pairs)
    sources = {text.strip() for pair in pairs for text in pair.segments[1::2] or [pair.source]}
    targets = Counter(text.strip() for pair in pairs for text in pair.references)
    apart = set()

    def others() -> Iterator[str]:
        for text in texts:
            if text.strip() in sources or targets[text.strip()] > 0:
                targets[text.strip()] -= 1  # another row may have the same target
                apart.add(text)
            else:
                yield text

    seen = used_ids(whole.tokenizer, others(), whole.prefix)
    trial = _compare(whole, trim(whole, seen, all_scripts), pairs, cuda_device)
    used = seen | used_ids(whole.tokenizer, apart, whole.prefix)
    return trim(whole, used, all_scripts), len(used), trial


def _unseen_pairs(whole: Checkpoint, paths: Sequence[str], encoding: str, most: int) -> List[Pair]:
    """From the first file that the model's reader takes. Without one, any text is a source."""
    reader = reader_of(whole, {"encoding": encoding}).for_prediction()
    rows: List[Pair] = []
    for path in paths:
        with suppress(InputError):
            rows = rows or sample(
                (p for p in reader.pairs(path) if p.source.strip()), HELD_OUT * most
            )
    if not rows:
        texts = (text for path in paths for text in read_texts(path, encoding))
        part = next(iter(whole.task.parts), None)
        rows = [Pair(text, [], part=part) for text in sample(texts, HELD_OUT * most)]
    if not rows:
        raise InputError("The data files hold no text, so they say nothing of what to keep.")
    return rows[::HELD_OUT]


def _compare(whole: Checkpoint, trimmed: Checkpoint, pairs: List[Pair], cuda_device: int) -> Trial:
    texts: List[List[str]] = []
    losses, tokens, target_tokens = [], [], 0
    device = int_to_device(cuda_device)
    for checkpoint in whole, trimmed:
        reader = reader_of(checkpoint).for_prediction()
        module: EncoderDecoder = checkpoint.build(device=device).eval().to(device)
        scheduler, prompts = Scheduler(module, checkpoint.tokenizer), reader.prompts(pairs, True)
        texts.append([output.text for output in greedy_answers(scheduler, prompts)])
        # A row without a target has the whole model's answer for one.
        targets = checkpoint.tokenizer.encode(
            [(*pair.references, own)[0] for pair, own in zip(pairs, texts[0])]
        )
        targets = [ids[: module.decoder.positions.limit] for ids in targets]
        asked = [Question(p, SearchOptions(), target=ids) for p, ids in zip(prompts, targets)]
        losses.append(-sum(answer.outputs[0].score for answer in answers(asked, scheduler.run)))
        tokens.append(sum(len(prompt.ids) + len(ids) for prompt, ids in zip(prompts, targets)))
        target_tokens = target_tokens or sum(map(len, targets))
        del module, scheduler  # before the next one is read
    changed = [
        {"source": pair.source, "before": before, "after": after}
        for pair, before, after in zip(pairs, *texts)
        if before != after
    ]
    before, after = (math.exp(min(loss / target_tokens, 700)) for loss in losses)
    example = min(changed, key=lambda row: len(row["source"]), default=None)
    return Trial(len(pairs), len(changed), before, after, tokens[0], tokens[1], example)
