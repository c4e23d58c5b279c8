"""Sources and their references from a user's files, whatever their format."""

import os
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence

from allennlp_t5heads.data.columns import find_columns
from allennlp_t5heads.data.findings import Findings
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, chunks, excerpt, extension, read_lines
from allennlp_t5heads.data.paths import file_groups
from allennlp_t5heads.data.records import (
    RECORD_EXTENSIONS,
    FieldName,
    as_plain_json,
    missing_field,
    read_records,
    texts_at,
)
from allennlp_t5heads.data.tables import TABLE_EXTENSIONS, Table, is_table
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import Template

_KEPT_QUOTES = (
    "A cell is in double quotes, which are kept as text. If a spreadsheet or a CSV writer added "
    "them, set the reader's `quoting: true`."
)
_ABOVE_HEADER = "Rows above the header are left out. If they are data, set `source_field` to 0."
_EMPTY_SOURCE = (
    "The source's cell is empty, and another is not. Remove a leading tab, or name the sources' "
    "column in the reader's `source_field`."
)
_EMPTY_FIELD = "A field of the `source_template` is empty, so the source has a gap there."


class Pair(NamedTuple):
    source: str  # without the prefix
    references: List[str]  # none of them blank; training uses the first
    line: int = 0
    path: str = ""
    part: Optional[str] = None
    segments: Sequence[str] = ()  # of the source, if a template made it: see `Template.fill`
    tokens: Sequence[int] = ()  # of raw text, which has these in place of a source
    filler: bool = False  # a copy that only evens out the shards of a distributed run
    # What a record may add in prediction:
    choices: Optional[List[str]] = None
    target_prefix: Optional[str] = None
    carried: Optional[Dict[str, Any]] = None


@dataclass(frozen=True)
class PairFormat:
    """Where the texts are in a user's files. For `prediction`, every row is kept, target or not."""

    source_field: FieldName = "source"
    target_fields: Sequence[FieldName] = ("target",)
    source_suffix: Optional[str] = None
    target_suffixes: Sequence[str] = ()
    encoding: str = DEFAULT_ENCODING
    quoting: bool = False
    template: Optional[Template] = None
    labels: Optional[Dict[str, str]] = None  # from a stored target to the text that it stands for
    needs_targets: bool = True
    prediction: bool = False

    def __post_init__(self) -> None:
        for name in (self.source_field, *self.target_fields):
            if not (name.strip() if isinstance(name, str) else type(name) is int and name >= 0):
                raise InputError(
                    f"`source_field` or `target_field` is {name!r}. Give a column's name, its "
                    'number from 0, or a JSON path such as "translation.en".'
                )
        if not self.target_fields:
            raise InputError("`target_field` is empty. Name the column or key of the targets.")
        if self.source_suffix is None and self.target_suffixes:
            raise InputError("`target_suffix` is set, so the reader needs `source_suffix` too.")

    @property
    def source_fields(self) -> List[FieldName]:
        if self.template is None:
            return [self.source_field]
        return [int(name) if name.isdecimal() else name for name in self.template.fields]

    def read(self, path: str, findings: Optional[Findings] = None) -> Iterator[Pair]:
        """Stream the pairs of a file, stem or pattern, noting in `findings` what was left out."""
        findings = findings or Findings()
        for files in file_groups(path, self.source_suffix, self.target_suffixes):
            findings.groups.append(files)
            kept = 0
            for pair in self._rows(files, findings):
                has_source = bool(pair.source.strip())
                if self.prediction or (has_source and (pair.references or not self.needs_targets)):
                    kept += 1
                    if not all(value.strip() for value in pair.segments[1::2]):
                        findings.doubts[_EMPTY_FIELD].add(pair.path, pair.line)
                    yield pair
                elif has_source or pair.references:
                    reason = "an empty target" if has_source else "an empty source"
                    findings.skipped[reason].add(pair.path, pair.line)
            if not kept and not self.prediction:
                wanted = "a source and a target" if self.needs_targets else "a text"
                raise InputError(f"{files[0]} is empty, or none of its rows has {wanted}.")

    def from_text(
        self, text: str, targets: Sequence[str] = (), path: str = "", line: int = 0
    ) -> Pair:
        """A pair from a source in one piece: a template's only field, or all of it filled in."""
        if self.template is None or not text.strip():
            return self._pair([text], targets, path, line)
        values = self.template.values_in(text)
        if values is None and len(set(self.template.fields)) > 1:
            raise InputError(
                f"{_place(path, line)}: {excerpt(text)} does not have the form of the "
                f"`source_template` {self.template.pattern!r}. Write it in that form, or give its "
                "fields by name in JSON or in a table."
            )
        return self._pair(values or [text] * len(self.source_fields), targets, path, line)

    def from_record(self, record: Any, path: str = "", line: int = 0) -> Pair:
        """A pair from a JSON object. In prediction, the key "source" always serves."""
        place = _place(path, line)
        values = [texts_at(record, name, place) for name in self.source_fields]
        whole = texts_at(record, "source", place) if None in values and self.prediction else None
        if None in values and whole is None:
            key = "source_field" if self.template is None else "source_template"
            raise missing_field(record, key, self.source_fields[values.index(None)], place)
        targets = self._targets_in(record, place)
        if whole is None:
            pair = self._pair([" ".join(texts or []) for texts in values], targets, path, line)
        else:
            pair = self.from_text(" ".join(whole), targets, path, line)
        if not self.prediction or not isinstance(record, dict):
            return pair
        used = {"choices", "target_prefix", *(self.source_fields if whole is None else ["source"])}
        return pair._replace(
            choices=_choices_in(record, place),
            target_prefix=" ".join(texts_at(record, "target_prefix", place) or []) or None,
            carried=as_plain_json({key: record[key] for key in record if key not in used}),
        )

    def _targets_in(self, record: Any, place: str) -> List[str]:
        fields = list(self.target_fields)
        if fields == ["target"] and "answers" in record and "target" not in record:
            fields = ["answers"]  # as in SQuAD
        try:
            found = [texts_at(record, name, place) for name in fields]
        except InputError:
            if self.needs_targets:
                raise
            return []  # here it is just another key of the record
        if found[0] is None and self.needs_targets:
            raise missing_field(record, "target_field", fields[0], place)
        return [text for texts in found for text in texts or []]

    def _pair(self, values: Sequence[str], targets: Sequence[str], path: str, line: int) -> Pair:
        references = [self._label(text, path, line) for text in targets if text.strip()]
        if self.template is None or not "".join(values).strip():
            return Pair(values[0], references, line, path)
        segments = self.template.fill(values)
        return Pair("".join(segments), references, line, path, segments=segments)

    def _label(self, target: str, path: str, line: int) -> str:
        if self.labels is None:
            return target
        label = self.labels.get(target.strip(), target.strip())
        if self.needs_targets and label not in self.labels.values():
            raise InputError(
                f"{_place(path, line)}: the target {excerpt(target)} is not one of the reader's "
                f"`target_labels`, {excerpt(', '.join(self.labels), 300)}. Add it, or correct it."
            )
        return label

    def _rows(self, files: List[str], findings: Findings) -> Iterator[Pair]:
        path, kind, suffix = files[0], extension(files[0]), self.source_suffix
        if suffix is not None and path.endswith((suffix, suffix + ".gz")):
            if self.needs_targets and len(files) == 1:
                raise InputError(f"{path} has no targets: set the reader's `target_suffix`.")
            present = list(filter(os.path.isfile, files))
            return self._parallel_rows(files if self.needs_targets else present)
        if kind in RECORD_EXTENSIONS:
            return self._record_rows(path, findings)
        has_columns = self.needs_targets or kind in TABLE_EXTENSIONS
        if has_columns or (self.prediction and is_table(path, self.encoding)):
            return self._table_rows(path, findings)
        findings.layout = findings.layout or "Read as plain text, one source a line."
        return self._parallel_rows(files)

    def _record_rows(self, path: str, findings: Findings) -> Iterator[Pair]:
        for line, record in read_records(path, self.encoding):
            if record is None:
                yield Pair("", [], line, path)
                continue
            yield self.from_record(record, path, line)
            for name in self.target_fields[1:] if self.needs_targets else ():
                if texts_at(record, name, _place(path, line)) is None:
                    doubt = f'No "{name}" of `target_field` is there, so a reference is missing.'
                    findings.doubts[doubt].add(path, line)

    def _parallel_rows(self, files: List[str]) -> Iterator[Pair]:
        streams = [read_lines(name, self.encoding) for name in files]
        for number, lines in enumerate(zip_longest(*streams), start=1):
            # Blank lines past the end of the other file cannot have shifted anything.
            if None in lines and any(line and line.strip() for line in lines):
                counts = (sum(1 for _ in read_lines(name, self.encoding)) for name in files)
                sizes = " and ".join(f"{name} has {n:,} lines" for name, n in zip(files, counts))
                raise InputError(f"{sizes}. Parallel files must match line for line.")
            if lines[0] is not None:
                yield self.from_text(lines[0], list(filter(None, lines[1:])), files[0], number)

    def _table_rows(self, path: str, findings: Findings) -> Iterator[Pair]:
        sources = self.source_fields
        names = [name for name in (*sources, *self.target_fields) if isinstance(name, str)]
        table = Table(path, self.encoding, self.quoting, names)
        columns = find_columns(table, sources, self.target_fields, self.needs_targets)
        header = columns.header
        if columns.doubt:
            findings.doubts[columns.doubt].add(path, header.line if header else 1)
        if header is not None:
            findings.layout = findings.layout or f"The header is line {header.line}."
        for row in table.rows:
            if header is not None and row.line <= header.line:
                if row.line < header.line and row.width >= header.width:
                    findings.doubts[_ABOVE_HEADER].add(path, row.line)
                continue
            if header is not None and row.cells == header.cells and not self.prediction:
                findings.skipped["the header again"].add(path, row.line)
                continue
            texts = columns.texts(table, row)
            pair = self._pair(texts[: len(sources)], texts[len(sources) :], path, row.line)
            if not table.quoted and row.looks_quoted:
                findings.doubts[_KEPT_QUOTES].add(path, row.line)
            if self.prediction and row.width and not pair.source:
                findings.doubts[_EMPTY_SOURCE].add(path, row.line)
            if not findings.layout and pair.source and (pair.references or not self.needs_targets):
                shown = " -> ".join(map(excerpt, [pair.source, *pair.references]))
                missing = f"No header names {' and '.join(names)}" if names else "No header"
                findings.layout = f"{missing}, so line {row.line} is read as data: {shown}"
            if self.prediction and header is not None:
                cells = enumerate(zip_longest(header.cells, row.cells, fillvalue=""))
                used = columns.indices[: len(sources)]
                pair = pair._replace(carried={k: v for i, (k, v) in cells if k and i not in used})
            yield pair


def in_chunks(pairs: Iterable[Pair]) -> Iterator[List[Pair]]:
    """Groups to tokenize in one call."""
    return chunks(pairs, 512, lambda pair: len(pair.source) + sum(map(len, pair.references)))


def _choices_in(record: Dict[str, Any], place: str) -> Optional[List[str]]:
    if record.get("choices") is None:
        return None
    choices = texts_at(record, "choices", place) if isinstance(record["choices"], list) else None
    if not choices or not all(choice.strip() for choice in choices):
        raise InputError(f'{place}: "choices" must be a list of texts, such as ["yes", "no"].')
    return choices


def _place(path: str, line: int) -> str:
    return f"{path}, line {line}" if path else "An input"
