"""The `t5heads` dataset reader: checks, mixes, shards and tokenizes the parts of a data path."""

import copy
import logging
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Set, Tuple, Union

from allennlp.data import DatasetReader, Instance

from allennlp_t5heads.checkpoints import tokenizer_and_prefix
from allennlp_t5heads.data import mixing
from allennlp_t5heads.data.encoding import SideEncoder
from allennlp_t5heads.data.lines import DEFAULT_ENCODING
from allennlp_t5heads.data.pairs import Pair, in_chunks
from allennlp_t5heads.data.part import Part
from allennlp_t5heads.data.paths import as_list, named_paths, plain
from allennlp_t5heads.data.summary import Summary
from allennlp_t5heads.errors import InputError

logger = logging.getLogger(__name__)

Input = Union[str, Dict[str, Any], Pair]  # a text, a JSON record, or what `pairs` yields


@DatasetReader.register("t5heads")
class T5HeadsReader(DatasetReader):
    """Reads tables, JSON, Parquet, parallel files and raw text. docs/data.md has the keys."""

    def __init__(
        self,
        model_name: str,
        source_prefix: Optional[str] = None,
        source_max_tokens: Optional[int] = 512,
        target_max_tokens: Optional[int] = 512,
        source_field: Union[int, str] = "source",
        target_field: Union[int, str, list] = "target",
        source_suffix: Optional[str] = None,
        target_suffix: Union[str, list, None] = None,
        encoding: str = DEFAULT_ENCODING,
        quoting: bool = False,
        max_instances: Optional[int] = None,
        serialization_dir: Optional[str] = None,
        source_template: Optional[str] = None,
        target_labels: Any = None,
        group_by_source: bool = False,
        span_corruption: Any = None,
        parts: Any = None,
        mixing_temperature: float = 1.0,
    ) -> None:
        super().__init__(
            max_instances=max_instances,
            manual_distributed_sharding=True,
            manual_multiprocess_sharding=True,
            serialization_dir=serialization_dir,
        )
        if not mixing_temperature >= 1:
            raise InputError(f"`mixing_temperature` is {mixing_temperature}. Give 1 or more.")
        self.tokenizer, source_prefix = tokenizer_and_prefix(
            model_name, source_prefix, serialization_dir
        )
        keys = dict(
            source_prefix=source_prefix,
            source_max_tokens=source_max_tokens,
            target_max_tokens=target_max_tokens,
            source_field=source_field,
            target_field=target_field,
            source_suffix=source_suffix,
            target_suffix=target_suffix,
            encoding=encoding,
            quoting=quoting,
            max_instances=max_instances,
            source_template=source_template,
            target_labels=plain(target_labels),
            group_by_source=group_by_source,
            span_corruption=plain(span_corruption),
        )
        # Data outside any named part goes by the reader's own keys, under the name None.
        self._parts = {
            name: Part.from_keys({**keys, **own}, self.tokenizer, str(model_name))
            for name, own in {None: {}, **_checked_parts(plain(parts), keys)}.items()
        }
        self._temperature: Optional[float] = mixing_temperature  # None: one part after another
        self._summaries: Dict[Tuple, Summary] = {}
        self._longest = [0, 0]  # source and target; its copies for training and scoring share it
        self._warned_of: Set[Optional[str]] = set()

    @property
    def source_prefix(self) -> str:
        return self._parts[None].prefix

    @source_prefix.setter
    def source_prefix(self, text: str) -> None:
        self._parts = {**self._parts, None: replace(self._parts[None], prefix=text)}

    @property
    def source_max_tokens(self) -> Optional[int]:
        return self._parts[None].sources.max_tokens

    @source_max_tokens.setter
    def source_max_tokens(self, limit: Optional[int]) -> None:
        """Sets it for every part."""
        sources = SideEncoder("source", self.tokenizer, limit, self._parts[None].sources.model_name)
        self._parts = {name: replace(part, sources=sources) for name, part in self._parts.items()}

    @property
    def labels(self) -> Optional[List[str]]:
        """The texts of `target_labels`."""
        return self._parts[None].labels

    def labels_for(self, pair: Pair) -> Optional[List[str]]:
        return self._part(pair.part).labels

    def for_training(self) -> "T5HeadsReader":
        """A copy that trains on every row, also on those that share a source."""
        return self._copy(Part.for_training, self._temperature)

    def for_evaluation(self) -> "T5HeadsReader":
        """A copy that reads each part once, and corrupts the same spans each time."""
        return self._copy(Part.for_evaluation, None)

    def for_prediction(self) -> "T5HeadsReader":
        """A copy that reads every row, needs no targets, and leaves them out of instances."""
        reader = self._copy(Part.for_prediction, None)
        reader.max_instances, reader._longest = None, [0, 0]
        reader._set_distributed_info(None)
        return reader

    def summarize(self, data_path: Any) -> List[Summary]:
        """Check the whole of each part, and log what was found. Each is read for this only once."""
        paths = named_paths(data_path)
        absent = [name for name in self._parts if name is not None and name not in paths]
        if absent and self._temperature is not None:
            raise InputError(
                f"The reader has a part {absent[0]!r}, but the data path gives it no data. Name "
                f"each part's files, as in {{{absent[0]}: 'train.tsv'}}, or remove the part."
            )
        keys = [(name, *files) for name, files in paths.items()]
        new = [key for key in keys if key not in self._summaries]
        for key in new:
            self._summaries[key] = summary = self._part(key[0]).summarize(key[0], paths[key[0]])
            self._longest[:] = map(max, self._longest, summary.longest)
        summaries = [self._summaries[key] for key in keys]
        counts = mixing.draws([summary.pairs for summary in summaries], self._temperature or 1)
        for key, summary, count in zip(keys, summaries, counts):
            if key in new and self._place()[::2] == (0, 0):
                summary.log(drawn=count)
        return summaries

    def pairs(self, path: Any) -> Iterator[Pair]:
        """All the pairs of a data path as text, without the prefix."""
        sizes = [summary.pairs for summary in self.summarize(path)]
        readers = [partial(self._pairs_of, *part) for part in named_paths(path).items()]
        return self._combine(readers, sizes)

    def read(self, file_path: Any) -> Iterator[Instance]:
        # The parent's would apply `max_instances` to each shard, and cut the fillers off.
        return self._read(file_path)

    def _read(self, file_path: Any) -> Iterator[Instance]:
        for chunk in in_chunks(mixing.share(self.pairs(file_path), *self._place())):
            instances = {
                name: self._part(name).instances(
                    [p for p in chunk if p.part == name], self._longest
                )
                for name in dict.fromkeys(pair.part for pair in chunk)
            }
            yield from (next(instances[pair.part]) for pair in chunk)

    def to_pair(self, source: Input) -> Pair:
        """A source as prediction reads it. A record may name its "part"."""
        if isinstance(source, Pair):
            return source
        name = source.get("part") if isinstance(source, dict) and len(self._parts) > 1 else None
        if name is not None and name not in list(self._parts):
            raise InputError(f'An input has the "part" {name!r}, but the parts are {self._names}.')
        pair_format = replace(self._part(name).format, needs_targets=False, prediction=True)
        read: Any = pair_format.from_text if isinstance(source, str) else pair_format.from_record
        return read(source)._replace(part=name)

    def text_to_instance(  # type: ignore[override]
        self, source: Input, target: Union[str, Sequence[str], None] = None
    ) -> Instance:
        """An instance for a source and, if given, a target or a list of references."""
        pair = self.to_pair(source)._replace(references=as_list(target))
        sides = self.encode_sources([pair]) + self.encode_targets(pair.references[:1])
        return self._part(pair.part).instance(pair, sides, list(map(len, [*sides, ()][:2])))

    def json_to_instance(self, record: Any) -> Instance:
        """An instance for a line of `allennlp predict`."""
        if isinstance(record, str):
            raise InputError(f'An input is the text {record[:80]!r}. Write {{"source": "..."}}.')
        return self.text_to_instance(record)

    def encode_sources(self, texts: Sequence[Input]) -> List[List[int]]:
        """Ids with the prefix and template, cut to `source_max_tokens`. Warns of what is lost."""
        pairs = list(map(self.to_pair, texts))
        rows = {}
        for name in dict.fromkeys(pair.part for pair in pairs):
            part = self._part(name)
            segments = [part.source_segments(pair) for pair in pairs if pair.part == name]
            rows[name] = iter(part.sources.encode_and_warn(segments))
        return [next(rows[pair.part]) for pair in pairs]

    def encode_targets(self, texts: Sequence[str]) -> List[List[int]]:
        """Ids cut to `target_max_tokens`. Warns of what is lost."""
        return self._parts[None].targets.encode_and_warn([[text] for text in texts])

    @property
    def _names(self) -> str:
        return ", ".join(filter(None, self._parts))

    def _part(self, name: Optional[str]) -> Part:
        if name is not None and name in self._parts:
            return self._parts[name]
        default = self._parts[None]
        marked = [key for key, part in self._parts.items() if part.prefix or part.format.template]
        if marked and None not in marked and name not in self._warned_of:
            self._warned_of.add(name)
            logger.warning(
                f"The input is in none of the parts ({self._names}), so it gets no prefix. Add "
                f'"part": "{marked[0]}" to a JSON line, write a data path as '
                f'\'{{"{marked[0]}": "FILE"}}\', or give --prefix.'
            )
        return default

    def _pairs_of(self, name: Optional[str], paths: List[str]) -> Iterator[Pair]:
        return (pair._replace(part=name) for pair in self._part(name).pairs(paths))

    def _combine(self, readers: Sequence[mixing.PartReader], sizes: List[int]) -> Iterator[Pair]:
        if self._temperature is None or len(readers) == 1:
            return chain.from_iterable(read() for read in readers)
        return mixing.mixed(readers, sizes, self._temperature)

    def _place(self) -> Tuple[int, int, int, int]:
        """This process's rank of how many, and its loader worker of how many."""
        ranks, workers = self._distributed_info, self._worker_info
        rank = (ranks.global_rank, ranks.world_size) if ranks else (0, 1)
        worker = (workers.id, workers.num_workers) if workers else (0, 1)
        return (*rank, *worker)

    def _copy(self, adapt: Callable[[Part], Part], temperature: Optional[float]) -> "T5HeadsReader":
        reader = copy.copy(self)
        reader._parts = {name: adapt(part) for name, part in self._parts.items()}
        reader._temperature, reader._summaries = temperature, {}
        return reader


def _checked_parts(parts: Any, keys: Dict[str, Any]) -> Dict[Optional[str], Dict[str, Any]]:
    parts = {} if parts is None else parts
    if not isinstance(parts, dict) or not all(isinstance(own, dict) for own in parts.values()):
        raise InputError(f"`parts` is {parts!r}. Write it as {{de: {{source_prefix: '...'}}}}.")
    for name, own in parts.items():
        for key in own.keys() - keys.keys():
            raise InputError(f"`parts.{name}.{key}` is not a key. A part takes {', '.join(keys)}.")
    # A part's own field or template replaces whichever of the two it would inherit.
    neither = {"source_field": "source", "source_template": None}
    return {
        name: {**neither, **own} if own.keys() & neither else own for name, own in parts.items()
    }
