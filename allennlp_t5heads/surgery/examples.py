"""The pairs that surgery calibrates and measures on, and running a model over them."""

import copy
import heapq
import itertools
import logging
import math
import os
import random
from typing import (
    Any,
    Dict,
    Iterable,
    Iterator,
    List,
    Mapping,
    NamedTuple,
    Optional,
    Tuple,
    TypeVar,
)

import torch
from allennlp.common import Params
from allennlp.common.util import int_to_device
from torch import Tensor
from tqdm import tqdm

from allennlp_t5heads.answers import answers, questions
from allennlp_t5heads.attention.site import Probe
from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.checkpoints.stored_config import check_keys
from allennlp_t5heads.compat.devices import require_device
from allennlp_t5heads.data.frames import is_frame
from allennlp_t5heads.data.pairs import Pair, Prompt
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.decoding.jobs import Output
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.scheduler import Scheduler
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import Tokens, by_length
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.modules.stack import StackOutput
from allennlp_t5heads.training.loss import cross_entropy

logger = logging.getLogger(__name__)

MAX_PAIRS = 320
BATCH_SIZE = 16

HELD_OUT = 5  # one source in so many

Item = TypeVar("Item")
Ids = List[int]
Encoded = Optional[StackOutput]  # a batch's sources, if the encoder has run already


class Batch(NamedTuple):
    source: Tokens
    target: Tokens

    def decode(
        self, module: EncoderDecoder, probe: Optional[Probe] = None, encoded: Encoded = None
    ) -> StackOutput:
        encoded = encoded or module.encode(*self.source, probe=probe)
        inputs = module.shift_right(self.target.ids)
        return module.decode(inputs, self.target.mask, encoded, probe=probe)

    def loss(
        self, module: EncoderDecoder, probe: Optional[Probe] = None, encoded: Encoded = None
    ) -> Tensor:
        """The negative log-probability of the targets, summed."""
        decoded = self.decode(module, probe, encoded)
        labels = decoded.layout.pack(self.target.ids)
        return cross_entropy(module.scale_output(decoded.hidden), module.lm_head, labels)[0]


class Examples:
    """A fixed random sample of some data, as one checkpoint's token ids.

    `data` is a data path, a data frame, or an iterable of records, of (source, target) pairs or of
    sources. With sources alone, the checkpoint's greedy answers are the targets. The keys in
    `reader` replace those of the checkpoint's dataset reader.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        data: Any,
        max_pairs: int = MAX_PAIRS,
        batch_size: int = BATCH_SIZE,
        cuda_device: int = -1,
        reader: Optional[Mapping[str, Any]] = None,
    ) -> None:
        if min(max_pairs, batch_size) < 1:
            raise InputError("max_pairs and batch_size must be at least 1.")
        require_device(cuda_device)
        self.batch_size, self.device = batch_size, int_to_device(cuda_device)
        self._fingerprint = checkpoint.tokenizer.fingerprint
        self.targets_are_outputs = False
        self._read(checkpoint, data, reader_of(checkpoint, reader), max_pairs)

    @classmethod
    def of_ids(
        cls, checkpoint: Checkpoint, pairs: List[Tuple[Ids, Ids]], device: torch.device
    ) -> "Examples":
        examples = cls.__new__(cls)
        examples.batch_size, examples.device, examples.pairs = BATCH_SIZE, device, pairs
        examples._fingerprint, examples.targets_are_outputs = checkpoint.tokenizer.fingerprint, True
        return examples

    def _read(
        self, checkpoint: Checkpoint, data: Any, reader: T5HeadsReader, max_pairs: int
    ) -> None:
        is_path = isinstance(data, (str, os.PathLike, dict)) and not is_frame(data)
        blocks = (reader.keys, *(reader.keys["parts"] or {}).values())
        if is_path and any(block.get("span_corruption") is not None for block in blocks):
            instances = sample(reader.for_evaluation().limited_to(None).read(data), max_pairs)
            self.pairs = [
                (list(row["source_tokens"].token_ids), list(row["target_tokens"].token_ids))
                for row in instances
            ]
            return
        reader = reader.for_prediction()
        data = reader.frame_pairs(data, "In the data") if is_frame(data) else data
        rows = reader.pairs(data) if is_path else (_as_pair(reader, item) for item in data)
        chosen = _usable(sample((row for row in rows if row.source.strip()), max_pairs))
        if not chosen:
            raise InputError(f"{data if is_path else 'The data'} holds no source text.")
        prompts = reader.prompts(chosen)
        if chosen[0].references:
            targets = reader.target_ids(chosen)
        else:
            logger.info("The data has no targets, so the model's own outputs stand in for them.")
            self.targets_are_outputs = True
            scheduler = Scheduler(self.load(checkpoint), checkpoint.tokenizer)
            targets = [output.tokens for output in greedy_answers(scheduler, prompts)]
        self.pairs = [(list(prompt.ids), target) for prompt, target in zip(prompts, targets)]

    def __len__(self) -> int:
        return len(self.pairs)

    def split(self) -> Tuple["Examples", "Examples"]:
        """Four fifths to calibrate on, and a fifth with other sources to measure on."""
        sources = list(dict.fromkeys(tuple(source) for source, _ in self.pairs))
        if len(sources) < 2:
            raise InputError(
                "Too little data: there is one source, and some must be kept apart to measure on. "
                "Give more pairs, best a few hundred, and raise --max-pairs if it limits them."
            )
        held_out = set(sources[::HELD_OUT])
        return (
            self._with([pair for pair in self.pairs if tuple(pair[0]) not in held_out]),
            self._with([pair for pair in self.pairs if tuple(pair[0]) in held_out]),
        )

    @torch.no_grad()
    def perplexity(self, checkpoint: Checkpoint) -> float:
        module = self.load(checkpoint)
        loss = sum(float(batch.loss(module)) for batch in self.batches("Scoring"))
        return math.exp(min(loss / sum(len(target) for _, target in self.pairs), 700))

    def load(self, checkpoint: Checkpoint) -> EncoderDecoder:
        """A frozen module to run these pairs through."""
        if checkpoint.tokenizer.fingerprint != self._fingerprint:
            raise InputError(
                f"The examples were made with another tokenizer than that of {checkpoint.name}. "
                "Make them again from this checkpoint."
            )
        return checkpoint.build(device=self.device).eval().requires_grad_(False).to(self.device)

    def groups(self, size: int) -> Iterator["Examples"]:
        """Groups of `size` different pairs at most, round and round the data without end."""
        endless = itertools.cycle(self.pairs)
        while True:
            yield self._with(list(itertools.islice(endless, min(size, len(self)))))

    def batches(
        self, description: Optional[str] = None, most_tokens: float = math.inf
    ) -> Iterator[Batch]:
        """Batches of similar length, with a progress bar if there is a `description`.

        One of more than `most_tokens` is divided, down to single pairs.
        """
        lengths, groups = [len(s) + len(t) for s, t in self.pairs], []
        for rows in by_length(lengths, self.batch_size):
            parts = min(max(math.ceil(len(rows) * lengths[rows[0]] / most_tokens), 1), len(rows))
            groups += [rows[first::parts] for first in range(parts)]
        for rows in groups if description is None else progress(groups, description, len(groups)):
            sides = zip(*(self.pairs[row] for row in rows))
            yield Batch(*(Tokens.padded(side, self.device) for side in sides))

    def _with(self, pairs: List[Tuple[Ids, Ids]]) -> "Examples":
        examples = copy.copy(self)
        examples.pairs = pairs
        return examples


def greedy_answers(scheduler: Scheduler, prompts: List[Prompt]) -> List[Output]:
    limit = scheduler.module.decoder.positions.limit or SearchOptions.max_steps
    options = SearchOptions(beam_size=1, max_steps=min(limit, SearchOptions.max_steps))
    with tqdm(None, "Answers", len(prompts), leave=False, unit=" lines", disable=None) as bar:
        found = answers(questions(prompts, options), lambda asked: scheduler.run(asked, bar.update))
    return [answer.outputs[0] for answer in found]


def reader_of(checkpoint: Checkpoint, keys: Optional[Mapping[str, Any]] = None) -> T5HeadsReader:
    """The checkpoint's own reader, under `keys`."""
    keys = copy.deepcopy({**reader_keys_of(checkpoint), **(keys or {})})
    return T5HeadsReader.from_params(Params(keys), model_name=checkpoint)


def reader_keys_of(checkpoint: Checkpoint) -> Dict[str, Any]:
    """How the checkpoint's own reader finds the texts in a file."""
    config = checkpoint.config
    check_keys(config, checkpoint.name)
    keys = config.get("validation_dataset_reader") or config["dataset_reader"]
    if keys.get("type") != "t5heads":
        return {}
    return {key: keys[key] for key in keys if key not in ("type", "model_name", "max_instances")}


def progress(batches: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    return tqdm(batches, description, total, leave=False, unit=" batches", disable=None)


def sample(items: Iterable[Item], count: int) -> List[Item]:
    """Drawn from the whole stream, which may be sorted, in memory for `count` items alone."""
    draw = random.Random(0).random
    return heapq.nsmallest(count, items, key=lambda _: draw())


def _as_pair(reader: T5HeadsReader, item: Any) -> Pair:
    if isinstance(item, Pair):
        return item
    source, *targets = item if isinstance(item, (tuple, list)) and len(item) == 2 else [item]
    if not isinstance(source, (str, dict)) or not all(isinstance(text, str) for text in targets):
        raise InputError(f"The data holds {item!r}, which is neither a text nor a pair of texts.")
    pair = reader.to_pair(source)
    return reader.with_target(pair, list(filter(str.strip, targets))) if targets else pair


def _usable(rows: List[Pair]) -> List[Pair]:
    """The rows with a target, or all of them if none has one."""
    complete = [row for row in rows if row.references]
    if 0 < len(complete) < len(rows):
        logger.warning("Left out %d of the rows, which have no target.", len(rows) - len(complete))
    return complete or rows
