"""Sources and their references from a data path, whatever its format."""

import os
import re
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence

from allennlp_t5heads.data.columns import FieldName, find_columns
from allennlp_t5heads.data.json_records import (
    JSON_EXTENSIONS,
    missing_field,
    read_records,
    texts_at,
)
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, excerpt, extension, read_lines
from allennlp_t5heads.data.tables import Table, is_table
from allennlp_t5heads.errors import InputError


class Pair(NamedTuple):
    source: str
    references: List[str]  # none of them blank; training uses the first
    line: int = 0
    filler: bool = False  # a copy that only evens out the shards of a distributed run


@dataclass
class Lines:
    """How many lines something happened on, and the first few of them."""

    count: int = 0
    first: List[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first) < 5:
            self.first.append(line)

    def __str__(self) -> str:
        numbers = ", ".join(map(str, self.first)) + (
            " and more" if self.count > len(self.first) else ""
        )
        return f"line {numbers}" if self.count == 1 else f"lines {numbers}"


@dataclass
class Findings:
    """What reading a file showed, beyond its pairs."""

    layout: str = ""
    skipped: Dict[str, Lines] = field(default_factory=dict)  # by reason
    quoted: Lines = field(default_factory=Lines)

    def skip(self, reason: str, line: int) -> None:
        self.skipped.setdefault(reason, Lines()).add(line)


@dataclass(frozen=True)
class PairFormat:
    """Where the texts are in a user's files. For `prediction`, every row is kept, target or not."""

    source_field: FieldName = "source"
    target_fields: Sequence[FieldName] = ("target",)
    source_suffix: Optional[str] = None
    target_suffixes: Sequence[str] = ()
    encoding: str = DEFAULT_ENCODING
    quoting: bool = False
    prediction: bool = False

    def __post_init__(self) -> None:
        fields = (self.source_field, *self.target_fields)
        for name in fields:
            if not (name.strip() if isinstance(name, str) else type(name) is int and name >= 0):
                raise InputError(
                    f"`source_field` or `target_field` is {name!r}. Give a column's name, its "
                    'number from 0, or a JSON path such as "translation.en".'
                )
        if not self.target_fields:
            raise InputError("`target_field` is empty. Name the column or key of the targets.")
        if self.source_suffix is None and self.target_suffixes:
            raise InputError("`target_suffix` is set, so the reader needs `source_suffix` too.")

    def read(self, path: str, findings: Optional[Findings] = None) -> Iterator[Pair]:
        """Stream the pairs of a data path, noting in `findings` what was left out."""
        findings = findings or Findings()
        kept = 0
        for pair in self._rows(path, findings):
            has_source = bool(pair.source.strip())
            if self.prediction or (has_source and pair.references):
                kept += 1
                yield pair
            elif has_source or pair.references:
                findings.skip("an empty target" if has_source else "an empty source", pair.line)
        if not kept and not self.prediction:
            raise InputError(f"{path} is empty, or none of its rows has a source and a target.")

    def source_of(self, record: object, place: str) -> str:
        """The source in a JSON record. For prediction, the key "source" always serves."""
        texts = texts_at(record, self.source_field, place)
        if texts is None and self.prediction:
            texts = texts_at(record, "source", place)
        if texts is None:
            raise missing_field(record, "source_field", self.source_field, place)
        return " ".join(texts)

    def _rows(self, path: str, findings: Findings) -> Iterator[Pair]:
        parallel = self._parallel_files(path)
        if parallel:
            return self._parallel_rows(parallel)
        if not os.path.isfile(path):
            problem = "is not an ordinary file" if os.path.exists(path) else "does not exist"
            raise InputError(
                f"The data path {path} {problem}. Give a data file, or set the reader's "
                "`source_suffix` and `target_suffix` if it is the stem of parallel files."
            )
        if extension(path) in JSON_EXTENSIONS:
            return self._json_rows(path)
        if self.prediction and not is_table(path, self.encoding):
            findings.layout = "Read as plain text, one source a line."
            return self._parallel_rows([path])
        return self._table_rows(path, findings)

    def _parallel_files(self, path: str) -> List[str]:
        """The source file and the target files; none if `path` is a data file in its own right."""
        if self.source_suffix is None:
            return []
        # The source file's own name, or the folder of "eng.txt" and "deu.txt", also serves.
        own_stem = re.sub(re.escape(self.source_suffix) + r"(\.gz)?$", "", path)
        for stem in (path, own_stem, os.path.join(path, "")):
            source = _plain_or_gzipped(stem + self.source_suffix)
            if os.path.isfile(source):
                targets = [_plain_or_gzipped(stem + suffix) for suffix in self.target_suffixes]
                if not targets and not self.prediction:
                    raise InputError(f"{source} has no targets: set the reader's `target_suffix`.")
                return [source, *(filter(os.path.isfile, targets) if self.prediction else targets)]
        if os.path.isfile(path):
            return []
        raise InputError(
            f"{path}{self.source_suffix} does not exist. With `source_suffix` set, the data path "
            "is what the names of the parallel files have in common."
        )

    def _parallel_rows(self, files: List[str]) -> Iterator[Pair]:
        streams = [read_lines(name, self.encoding) for name in files]
        for number, lines in enumerate(zip_longest(*streams), start=1):
            # Blank lines past the end of the other file cannot have shifted anything.
            if None in lines and any(line and line.strip() for line in lines):
                counts = (sum(1 for _ in read_lines(name, self.encoding)) for name in files)
                sizes = " and ".join(f"{name} has {n:,} lines" for name, n in zip(files, counts))
                raise InputError(f"{sizes}. Parallel files must match line for line.")
            if lines[0] is not None:
                yield Pair(lines[0], [text for text in lines[1:] if text and text.strip()], number)

    def _json_rows(self, path: str) -> Iterator[Pair]:
        for line, record in read_records(path, self.encoding):
            if record is None:
                yield Pair("", [], line)
                continue
            place = f"{path}, line {line}"
            source = self.source_of(record, place)
            targets = [texts_at(record, name, place) for name in self.target_fields]
            if targets[0] is None and not self.prediction:
                raise missing_field(record, "target_field", self.target_fields[0], place)
            yield Pair(source, [t for texts in targets for t in texts or [] if t.strip()], line)

    def _table_rows(self, path: str, findings: Findings) -> Iterator[Pair]:
        fields = [self.source_field, *self.target_fields]
        names = [name for name in fields if isinstance(name, str)]
        table = Table(path, self.encoding, self.quoting, names)
        columns = find_columns(table, fields, needs_targets=not self.prediction)
        header = columns.header
        if header is not None:
            findings.layout = f"The header is line {header.line}."
        for row in table.rows:
            if header is not None and row.line <= header.line:
                continue
            if header is not None and row.cells == header.cells and not self.prediction:
                findings.skip("the header again", row.line)
                continue
            source, *targets = columns.texts(table, row)
            references = [text for text in targets if text]
            if not table.quoted and row.looks_quoted:
                findings.quoted.add(row.line)
            if not findings.layout and source and (references or self.prediction):
                shown = " -> ".join(map(excerpt, [source, *references]))
                missing = f"No header names {' and '.join(names)}" if names else "No header"
                findings.layout = f"{missing}, so line {row.line} is read as data: {shown}"
            yield Pair(source, references, row.line)


def _plain_or_gzipped(path: str) -> str:
    return path + ".gz" if not os.path.exists(path) and os.path.exists(path + ".gz") else path
