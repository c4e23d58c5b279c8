"""The `t5heads` dataset reader: turns files and single records into what the model reads."""

import copy
import logging
from collections import Counter
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional, Sequence, Set, Tuple, Union

from allennlp.data import DatasetReader, Instance

from allennlp_t5heads.checkpoints import tokenizer_and_task
from allennlp_t5heads.checkpoints.bundle import write_base_task
from allennlp_t5heads.data import lessons, mixing
from allennlp_t5heads.data.corruption import windows
from allennlp_t5heads.data.documents import split
from allennlp_t5heads.data.findings import Findings
from allennlp_t5heads.data.formats import Entry
from allennlp_t5heads.data.frames import frame_rows, plain_fields
from allennlp_t5heads.data.lines import DEFAULT_ENCODING
from allennlp_t5heads.data.pairs import Pair, Prompt, grouped, in_chunks
from allennlp_t5heads.data.part import LAYOUT_KEYS, PREDICTION, SCORING, TRAINING, Part
from allennlp_t5heads.data.paths import as_list, named_paths, plain
from allennlp_t5heads.data.routing import Parts
from allennlp_t5heads.data.summary import Summary
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import KEYS

logger = logging.getLogger(__name__)

Input = Union[str, Dict[str, Any], Pair]  # a text, a record, or what `pairs` yields

_INHERITED: Any = "the model's"  # the default of a key for which None is a value


@DatasetReader.register("t5heads")
class T5HeadsReader(DatasetReader):
    """Reads for the task of `model_name`, under the keys given. docs/data.md has the keys."""

    def __init__(
        self,
        model_name: str,
        source_prefix: Optional[str] = None,
        source_max_tokens: Any = _INHERITED,
        target_max_tokens: Any = _INHERITED,
        source_field: Union[int, str, None] = None,
        target_field: Union[int, str, list, None] = None,
        source_suffix: Optional[str] = None,
        target_suffix: Union[str, list, None] = None,
        encoding: str = DEFAULT_ENCODING,
        quoting: Optional[bool] = None,
        max_instances: Optional[int] = None,
        serialization_dir: Optional[str] = None,
        source_template: Any = _INHERITED,
        target_labels: Any = _INHERITED,
        group_by_source: bool = True,
        span_corruption: Any = None,
        parts: Any = _INHERITED,
        mixing_temperature: float = 1.0,
        no_answer: Any = _INHERITED,
        sheet: Optional[str] = None,
        writes_sentinels: Any = _INHERITED,
        numeric_labels: Any = _INHERITED,
        split: Any = _INHERITED,
        fallback_limits: Any = None,
    ) -> None:
        keys = {key: value for key, value in locals().items() if key in (*KEYS, *LAYOUT_KEYS)}
        super().__init__(
            max_instances=max_instances,
            manual_distributed_sharding=True,
            manual_multiprocess_sharding=True,
            serialization_dir=serialization_dir,
        )
        if not mixing_temperature >= 1:
            raise InputError(f"`mixing_temperature` is {mixing_temperature}. Give 1 or more.")
        self.tokenizer, task = tokenizer_and_task(model_name, serialization_dir)
        self._inherited = task.limited_by(plain(fallback_limits))
        self._model_name, self._temperature = str(model_name), mixing_temperature
        self._longest = [0, 0]  # source and target; its copies for training and scoring share it
        self._set({key: plain(keys[key]) for key in keys if keys[key] is not _INHERITED}, TRAINING)

    def _set(self, given: Dict[str, Any], role: str) -> None:
        self._given, self._role, self.task = given, role, self._inherited.updated(given)
        self._summaries: Dict[Tuple, Summary] = {}
        self._met_parts: Set[Optional[str]] = set()
        self._met_sentinels = False  # in a target whose source has no gap for them to name
        self._met_numbers: Dict[Optional[str], bool] = {}  # whether a part's labels are numbers
        # For each part, how many sources that it would translate have several sentences, or not.
        self._met_units: "Counter[Tuple[Optional[str], bool]]" = Counter()
        make = partial(Part, role=role, tokenizer=self.tokenizer, model_name=self._model_name)
        self.parts = Parts(self.task, given, make)

    @property
    def keys(self) -> Dict[str, Any]:
        """Its whole task and file layout, as the keys of a reader for any model."""
        keys, given = {**self._given, **self.task.to_json()}, self._given.get("parts") or {}
        parts = {name: {**given.get(name, {}), **own} for name, own in keys["parts"].items()}
        return {**keys, "parts": parts or None}

    def updated(self, **keys: Any) -> "T5HeadsReader":
        """A copy with these of the reader's keys, for every part that does not set its own."""
        return self._copy(self._role, **keys)

    def with_every_part(self, **keys: Any) -> "T5HeadsReader":
        """A copy in which these keys replace also those that a part sets."""
        parts = self.keys["parts"] or {}
        return self.updated(**keys, parts={n: {**own, **keys} for n, own in parts.items()} or None)

    def limited_to(self, max_instances: Optional[int]) -> "T5HeadsReader":
        reader = self.with_every_part(max_instances=max_instances)
        reader.max_instances = max_instances
        return reader

    def with_parts_of(self, training_data: Any) -> "T5HeadsReader":
        """Training data may name more parts than the config does. Those have no keys."""
        given = self._given.get("parts")
        if not (given and training_data):
            return self
        more = {name: given.get(name, {}) for name in named_paths(training_data) if name}
        return self.updated(parts={**given, **more})

    def learn_task(self, training_data: Any) -> Dict[str, Any]:
        """The keys of the task that only its data can tell. The run's folder keeps them."""
        self.summarize(training_data)
        keys: Dict[str, Any] = {"writes_sentinels": True} if self._met_sentinels else {}

        def keys_of(name: Optional[str]) -> Dict[str, Any]:
            is_part = name and self.task.parts
            return keys.setdefault("parts", {}).setdefault(name, {}) if is_part else keys

        for name, are_numbers in self._met_numbers.items():
            if self.parts[name].task.numeric_labels or any(self._met_numbers.values()):
                keys_of(name)["numeric_labels"] = are_numbers
        for name in dict.fromkeys(name for name, _ in self._met_units):
            # In corpora of sentences, up to a tenth of the rows have two.
            if 3 * self._met_units[name, True] > self._met_units[name, False]:
                logger.info("Many sources have several sentences, so the model will split none.")
                keys_of(name)["split"] = "none"
        if keys and self.serialization_dir and self._place()[0] == 0:
            write_base_task(Path(self.serialization_dir), self._inherited.updated(keys))
        return keys

    def knowing(self, learnt: Dict[str, Any]) -> "T5HeadsReader":
        """A copy whose model's task has what `learn_task` found."""
        reader = copy.copy(self)
        reader._inherited = self._inherited.updated(learnt)
        return reader.updated()

    def for_evaluation(self) -> "T5HeadsReader":
        """A copy that reads each part once, and takes rows of one source for one example."""
        return self._copy(SCORING)

    def for_prediction(self) -> "T5HeadsReader":
        """A copy that reads every row, needs no targets, and leaves them out of instances."""
        reader = self._copy(PREDICTION)
        reader.max_instances, reader._longest = None, [0, 0]
        reader._set_distributed_info(None)
        return reader

    def _copy(self, role: str, **keys: Any) -> "T5HeadsReader":
        reader = copy.copy(self)
        reader._set({**self._given, **keys}, role)
        return reader

    def to_pair(
        self, source: Input, path: str = "", line: int = 0, part: Optional[str] = None
    ) -> Pair:
        """A text or a record as prediction reads it, in `part` unless it names its own."""
        if isinstance(source, Pair):
            return source
        if isinstance(source, str):
            entry = Entry([source], [], {}, path, line, is_whole=True, part=part)
        else:
            entry = self.parts.entry(source, path, line, needs_targets=False, name=part)
        return self.parts.pair(entry, needs_targets=False)

    def frame_pairs(self, frame: Any, place: str) -> List[Pair]:
        """The rows of a DataFrame or a Dataset, as prediction reads them."""
        rows: List[Any] = frame_rows(frame)
        reader, names, part = self, list(rows[0] if rows else ()), self.parts[self.parts.default]
        if len(names) == 1:
            rows = [{"source": row[names[0]]} for row in rows]
        elif not part.fields and part.format.source_field is None:
            reader = self.updated(**plain_fields(names))
        return [reader.to_pair(row, place, line) for line, row in enumerate(rows, 1)]

    def with_target(self, pair: Pair, target: Union[str, Sequence[str], None]) -> Pair:
        """With a target or a list of references, given as the data would store them."""
        part = self.parts[pair.part]
        texts = map(part.target_text, map(part.format.spelling, as_list(target)))
        return pair._replace(references=list(texts))

    def prompts(self, sources: Sequence[Input], splits: bool = False) -> List[Prompt]:
        """With the prefix and the template, within the task's limit. Warns of what is lost.

        With `splits`, they are for a search, which follows the task's `split`.
        """
        pairs = list(map(self.to_pair, sources))
        return self.parts.map(partial(Part.prompts, splits=splits), pairs)

    def encode_sources(self, texts: Sequence[Input]) -> List[List[int]]:
        return [list(prompt.ids) for prompt in self.prompts(texts)]

    def encode_targets(self, texts: Sequence[str]) -> List[List[int]]:
        """Ids within the task's limit. Warns of what is lost."""
        return [row.ids for row in self.parts[None].targets.encode_and_warn([[t] for t in texts])]

    def target_ids(self, pairs: Sequence[Pair], whole: bool = False) -> List[List[int]]:
        """Each pair's first reference, `whole` or within its part's limit."""

        def encode(part: Part, own: List[Pair]) -> List[List[int]]:
            encoder = part.whole_targets if whole else part.targets
            return [row.ids for row in encoder.encode_and_warn([p.references[:1] for p in own])]

        return self.parts.map(encode, pairs)

    def text_to_instance(  # type: ignore[override]
        self, source: Input, target: Union[str, Sequence[str], None] = None
    ) -> Instance:
        """An instance for a source and, if given, a target or a list of references."""
        pair = self.with_target(self.to_pair(source), target)
        part = self.parts[pair.part]
        (prompt,) = part.prompts([pair], self._role != TRAINING or not pair.references)
        targets = part.targets.encode_and_warn([[text] for text in pair.references[:1]])
        source_length = 0 if prompt.about["document"] else len(prompt.ids)
        return part.instance(prompt, targets, [source_length, sum(len(t.ids) for t in targets)])

    def summarize(self, data_path: Any) -> List[Summary]:
        """Check the whole of each part, and log what was found. Each is read for this only once."""
        if lessons.holds_lessons(data_path):
            return []
        paths = named_paths(data_path)
        keys = [(name, *files) for name, files in paths.items()]
        new = {key: self._summary(key[0], key[1:]) for key in keys if key not in self._summaries}
        for name in (self._given.get("parts") or ()) if self._role == TRAINING else ():
            if name not in self._met_parts:
                raise InputError(
                    f"The reader has a part {name!r}, but the data path gives it no data. Name "
                    f"each part's files, as in {{{name}: 'train.tsv'}}, or remove the part."
                )
        self._summaries.update(new)
        summaries = [self._summaries[key] for key in keys]
        temperature = self._temperature if self._role == TRAINING else 1
        counts = mixing.draws([summary.pairs for summary in summaries], temperature)
        for key, summary, count in zip(keys, summaries, counts):
            if key in new and self._place()[::2] == (0, 0):
                summary.log(drawn=count)
        return summaries

    def _summary(self, name: Optional[str], paths: Sequence[Any]) -> Summary:
        """Read and encode everything once, so that a lazy loader meets no surprise hours later."""
        part = self.parts[name or self.parts.default]
        summary = Summary(name, paths, part.sources, part.targets)
        for chunk in in_chunks(self._pairs_of(name, paths, summary)):
            summary.pairs += len(chunk)
            self._met_parts.update(pair.part for pair in chunk)
            encoded = [] if part.corruption else self.parts.map(Part.encode, chunk)
            for pair, sides in zip(chunk, encoded):
                summary.add_source("".join(self.parts[pair.part].segments(pair)), sides[0], pair)
                for index, side in enumerate(sides):
                    self._longest[index] = max(self._longest[index], len(side.ids))
                self._met_sentinels |= [part.has_sentinels(side) for side in sides] == [False, True]
                if pair.label is not None:
                    self._met_numbers[pair.part] = not isinstance(pair.label, str)
            if part.needs_targets:
                summary.add_targets([(pair, sides[1]) for pair, sides in zip(chunk, encoded)])
            self._count_units(chunk)
        if part.corruption is not None:
            window = part.corruption.window
            self._longest[:] = map(max, self._longest, part.corruption.lengths(window))
            summary.notes.append(f"Each pair is made from {window} tokens of running text.")
        return summary

    def _count_units(self, pairs: Sequence[Pair]) -> None:
        for pair in pairs if self._role == TRAINING else ():
            part = self.parts[pair.part]
            frame = part.frame(pair) if part.task.split is None else None
            if frame is not None:
                sentences, _ = split(frame.text, frame.language)
                self._met_units[pair.part if self.task.parts else None, len(sentences) > 1] += 1

    def pairs(self, path: Any) -> Iterator[Pair]:
        """All the pairs of a data path as text, without the prefix."""
        sizes = [summary.pairs for summary in self.summarize(path)]
        readers = [partial(self._pairs_of, *part) for part in named_paths(path).items()]
        return self._combine(readers, sizes)

    def read(self, file_path: Any) -> Iterator[Instance]:
        # The parent's would apply `max_instances` to each shard, and cut the fillers off.
        return self._read(file_path)

    def _read(self, file_path: Any) -> Iterator[Instance]:
        if lessons.holds_lessons(file_path):
            rows: Any = lessons.read_lessons(file_path)
            for lesson in mixing.share(rows, *self._place()):
                yield lessons.instance_of(lesson, self.parts)  # type: ignore[arg-type]
            return
        for chunk in in_chunks(mixing.share(self.pairs(file_path), *self._place())):
            yield from self.parts.map(partial(Part.instances, longest=self._longest), chunk)

    def _pairs_of(
        self, name: Optional[str], paths: Sequence[str], summary: Optional[Summary] = None
    ) -> Iterator[Pair]:
        """The pairs of the part `name`, but for rows that name another."""
        part = self.parts[name or self.parts.default]
        needs_targets, findings = part.needs_targets, summary or Findings()
        may_name_parts = self.task.parts and part.corruption is None
        route = partial(self.parts.entry, needs_targets=needs_targets) if may_name_parts else None
        how = part.fields, findings, needs_targets, self._role == PREDICTION, route

        def pair(entry: Entry) -> Pair:
            if entry.part is None:
                entry = entry._replace(part=name, is_whole=entry.is_whole or not part.fields)
            return self.parts.pair(entry, needs_targets)

        pairs: Iterator[Pair] = (pair(e) for path in paths for e in part.format.read(path, *how))
        if part.corruption is not None:
            on_line = summary.add_source if summary else lambda *_: None
            cut = windows(pairs, self.tokenizer, part.corruption.window, on_line)
            pairs = (window._replace(part=name or self.parts.default) for window in cut)
        elif part.groups:
            pairs = grouped(pairs, findings.joined)
        return islice(pairs, part.max_instances)

    def _combine(self, readers: Sequence[mixing.PartReader], sizes: List[int]) -> Iterator[Pair]:
        if self._role != TRAINING or len(readers) == 1:
            return chain.from_iterable(read() for read in readers)
        return mixing.mixed(readers, sizes, self._temperature)

    def _place(self) -> Tuple[int, int, int, int]:
        """This process's rank of how many, and its loader worker of how many."""
        ranks, workers = self._distributed_info, self._worker_info
        rank = (ranks.global_rank, ranks.world_size) if ranks else (0, 1)
        worker = (workers.id, workers.num_workers) if workers else (0, 1)
        return (*rank, *worker)
