"""The `t5heads` dataset reader: streams, shards and tokenizes the pairs of a data path."""

import copy
import logging
import os
import uuid
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence, Tuple, Union

from allennlp.data import DatasetReader, Field, Instance

from allennlp_t5heads.checkpoints import tokenizer_and_prefix
from allennlp_t5heads.data.encoding import SideEncoder
from allennlp_t5heads.data.fields import (
    SOURCE_LENGTHS,
    TARGET_LENGTHS,
    TextInstance,
    TokenIdsField,
    UnsizedMetadataField,
)
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, RECORD_LIMIT
from allennlp_t5heads.data.pairs import Findings, Pair, PairFormat
from allennlp_t5heads.data.summary import Ledger, Summary
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

logger = logging.getLogger(__name__)

_CHUNK_PAIRS = 512


@DatasetReader.register("t5heads")
class T5HeadsReader(DatasetReader):
    """Reads TSV, CSV, JSON Lines, JSON arrays and parallel text. docs/data.md has the keys."""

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
    ) -> None:
        super().__init__(
            max_instances=max_instances,
            manual_distributed_sharding=True,
            manual_multiprocess_sharding=True,
            serialization_dir=serialization_dir,
        )
        self._format = PairFormat(
            source_field=source_field,
            target_fields=_one_or_several(target_field),
            source_suffix=source_suffix,
            target_suffixes=_one_or_several(target_suffix),
            encoding=encoding,
            quoting=quoting,
        )
        self.tokenizer, self.source_prefix = tokenizer_and_prefix(
            model_name, source_prefix, serialization_dir
        )
        self._sources = SideEncoder("source", self.tokenizer, source_max_tokens)
        self._targets = SideEncoder("target", self.tokenizer, target_max_tokens)
        self._summarized = Ledger()
        self._identity = _run_identity(serialization_dir)

    def for_prediction(self) -> "T5HeadsReader":
        """A copy that reads every row, needs no targets, and leaves them out of instances."""
        reader = copy.copy(self)
        reader._format = replace(self._format, prediction=True)
        reader.max_instances = None
        reader._set_distributed_info(None)
        return reader

    def pairs(self, path: PathLike) -> Iterator[Pair]:
        """All the pairs of a data path as text, without the prefix."""
        self._summarize_once(path)
        return self._read_pairs(path)

    def read(self, file_path: Any) -> Iterator[Instance]:
        # The parent's would apply `max_instances` to each shard, and cut the fillers off.
        return self._read(file_path)

    def _read(self, file_path: PathLike) -> Iterator[Instance]:
        ranks, rank, workers, worker = 1, 0, 1, 0
        if self._distributed_info is not None:
            ranks, rank = self._distributed_info.world_size, self._distributed_info.global_rank
        if self._worker_info is not None:
            workers, worker = self._worker_info.num_workers, self._worker_info.id
        if rank == worker == 0:
            self._summarize_once(file_path)
        # Ranks take turns first, so a given worker has as many pairs on one rank as on another.
        padded = _pad_to_multiple(self._read_pairs(file_path), ranks)
        shard = islice(padded, worker * ranks + rank, None, workers * ranks)
        for chunk in _chunks(shard):
            sources = self._sources.encode([self.source_prefix + pair.source for pair in chunk])
            if self._format.prediction:
                for pair, source_ids in zip(chunk, sources):
                    yield self._instance(Pair(pair.source, []), source_ids, None)
            else:
                targets = self._targets.encode([pair.references[0] for pair in chunk])
                yield from map(self._instance, chunk, sources, targets)

    def text_to_instance(  # type: ignore[override]
        self, source: str, target: Union[str, Sequence[str], None] = None
    ) -> Instance:
        """An instance for a source and, if given, a target or a list of references."""
        pair = Pair(source, list(_one_or_several(target)))
        target_ids = self.encode_targets(pair.references[:1])[0] if pair.references else None
        return self._instance(pair, self.encode_sources([source])[0], target_ids)

    def json_to_instance(self, record: Any) -> Instance:
        """An instance for a line of `allennlp predict`, which has `source_field` or "source"."""
        source = replace(self._format, prediction=True).source_of(record, "An input line")
        return self.text_to_instance(source)

    def encode_sources(self, texts: Sequence[str]) -> List[List[int]]:
        """Ids with the prefix, cut to `source_max_tokens`. Warns of whatever is lost."""
        return self._sources.encode_and_warn([self.source_prefix + text for text in texts])

    def encode_targets(self, texts: Sequence[str]) -> List[List[int]]:
        """Ids cut to `target_max_tokens`. Warns of whatever is lost."""
        return self._targets.encode_and_warn(texts)

    def _instance(
        self, pair: Pair, source_ids: List[int], target_ids: Optional[List[int]]
    ) -> Instance:
        pad_id = self.tokenizer.pad_id
        fields: Dict[str, Field] = {
            "source_tokens": TokenIdsField(source_ids, pad_id, SOURCE_LENGTHS)
        }
        if target_ids is not None:
            fields["target_tokens"] = TokenIdsField(target_ids, pad_id, TARGET_LENGTHS)
        fields["metadata"] = UnsizedMetadataField(
            {
                "references": pair.references,
                "tokenizer": self.tokenizer.fingerprint,
                "blank": not pair.source.strip(),
                "filler": pair.filler,
            }
        )
        return TextInstance(fields, pair.source)

    def _read_pairs(self, path: PathLike, findings: Optional[Findings] = None) -> Iterator[Pair]:
        return islice(self._format.read(_one_path(path), findings), self.max_instances)

    def _summarize_once(self, path: PathLike) -> None:
        """Check the whole file first, so that even a lazy loader meets no surprise hours later."""
        path = _one_path(path)
        limits = (self._sources.max_tokens, self._targets.max_tokens, self.max_instances)
        key = (self._identity, os.path.abspath(path), self._format, self.source_prefix, limits)
        if key in self._summarized:
            return
        summary = Summary(path)
        for chunk in _chunks(self._read_pairs(path, summary.findings)):
            summary.add(chunk)
            summary.check(self._sources, [self.source_prefix + p.source for p in chunk], chunk)
            if not self._format.prediction:
                summary.check(self._targets, [pair.references[0] for pair in chunk], chunk)
        summary.log()
        self._summarized.add(key)


def _one_or_several(value: Any) -> Tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, (list, tuple)) else (value,)


def _one_path(path: Any) -> str:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise InputError(f"A data path must name one file, or parallel files' stem, not {path!r}.")
    return os.path.expanduser(path)


def _run_identity(serialization_dir: Optional[str]) -> str:
    """Equal for the readers of one training run, in whichever process they are built."""
    config = Path(serialization_dir or "", "config.json")
    if serialization_dir is None or not config.is_file():
        return uuid.uuid4().hex
    return f"{config.absolute()} {config.stat().st_mtime_ns}"  # each start rewrites the file


def _pad_to_multiple(pairs: Iterable[Pair], multiple: int) -> Iterator[Pair]:
    """Repeat the last pair as a filler: ranks drop their batches once one of them runs out."""
    count = 0
    for pair in pairs:
        count += 1
        yield pair
    for _ in range(-count % multiple):
        yield pair._replace(filler=True)


def _chunks(pairs: Iterable[Pair]) -> Iterator[List[Pair]]:
    """Groups to tokenize in one call, bounded in characters as well as in pairs."""
    chunk: List[Pair] = []
    characters = 0
    for pair in pairs:
        chunk.append(pair)
        characters += len(pair.source) + sum(map(len, pair.references))
        if len(chunk) == _CHUNK_PAIRS or characters > RECORD_LIMIT:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
