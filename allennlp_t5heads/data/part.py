"""One part of the data with its own settings: from its files to pairs, and from those to ids."""

import random
import zlib
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence

from allennlp.data import Field

from allennlp_t5heads.data.corruption import SpanCorruption, windows
from allennlp_t5heads.data.encoding import Encoded, SideEncoder
from allennlp_t5heads.data.fields import TextInstance, TokenIdsField, UnsizedMetadataField
from allennlp_t5heads.data.pairs import Pair, PairFormat, in_chunks
from allennlp_t5heads.data.paths import as_list
from allennlp_t5heads.data.summary import Summary
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import Template
from allennlp_t5heads.tokenization import TextTokenizer


@dataclass(frozen=True)
class Part:
    format: PairFormat
    prefix: str
    sources: SideEncoder
    targets: SideEncoder
    labels: Optional[List[str]]
    max_instances: Optional[int]
    group_by_source: bool
    corruption: Optional[SpanCorruption]
    fresh_spans: bool = True  # else a window always has the same spans
    notes_repeats: bool = True

    @classmethod
    def from_keys(cls, keys: Dict[str, Any], tokenizer: TextTokenizer, model_name: str) -> "Part":
        """`keys` are the reader's, with a named part's own laid over them."""
        template, spans = keys["source_template"], keys["span_corruption"]
        labels = _labels(keys["target_labels"], tokenizer)
        if template is not None and keys["source_field"] != "source":
            raise InputError("`source_template` replaces `source_field`. Give only one of them.")
        if spans is not None and (labels or keys["group_by_source"] or keys["target_suffix"]):
            raise InputError(
                "`span_corruption` makes its own targets, so it cannot go with `target_labels`, "
                "`target_suffix` or `group_by_source`. Give each task a part of its own."
            )
        pair_format = PairFormat(
            source_field=keys["source_field"],
            target_fields=as_list(keys["target_field"]),
            source_suffix=keys["source_suffix"],
            target_suffixes=as_list(keys["target_suffix"]),
            encoding=keys["encoding"],
            quoting=keys["quoting"],
            template=None if template is None else Template(template),
            labels=labels,
            needs_targets=spans is None,
        )
        prefix = keys["source_prefix"] or ""
        limits = keys["source_max_tokens"], keys["target_max_tokens"]
        return cls(
            pair_format,
            prefix,
            SideEncoder("source", tokenizer, limits[0], model_name),
            SideEncoder("target", tokenizer, limits[1], model_name),
            None if labels is None else list(dict.fromkeys(labels.values())),
            keys["max_instances"],
            keys["group_by_source"],
            None if spans is None else SpanCorruption(spans, tokenizer, prefix, *limits),
        )

    def for_training(self) -> "Part":
        return replace(self, group_by_source=False, notes_repeats=False)

    def for_evaluation(self) -> "Part":
        return replace(self, fresh_spans=False)

    def for_prediction(self) -> "Part":
        every_row = replace(self.format, needs_targets=False, prediction=True)
        return replace(self.for_training(), format=every_row, max_instances=None, corruption=None)

    def pairs(self, paths: Sequence[str], summary: Optional[Summary] = None) -> Iterator[Pair]:
        findings = summary.findings if summary else None
        pairs: Iterator[Pair] = (p for path in paths for p in self.format.read(path, findings))
        if self.corruption is not None:
            on_line = summary.sides[0].add if summary else lambda *_: None
            pairs = windows(pairs, self.sources.tokenizer, self.corruption.window, on_line)
        elif self.group_by_source:
            pairs = _grouped(pairs)
        elif summary and self.notes_repeats:
            pairs = summary.noting_repeats(pairs)
        return islice(pairs, self.max_instances)

    def summarize(self, name: Optional[str], paths: Sequence[str]) -> Summary:
        """Read and encode everything once, so that a lazy loader meets no surprise hours later."""
        summary = Summary(name, paths, self.sources, self.targets)
        for chunk in in_chunks(self.pairs(paths, summary)):
            summary.pairs += len(chunk)
            for index, rows in enumerate([] if self.corruption else self._encode(chunk)):
                for pair, row in zip(chunk, rows):
                    text = pair.references[0] if index else self.prefix + pair.source
                    summary.sides[index].add(text, row, pair)
                    summary.longest[index] = max(summary.longest[index], len(row.ids))
        if self.corruption is not None:
            window = self.corruption.window
            summary.longest = list(self.corruption.lengths(window))
            summary.notes.append(f"Each pair is made from {window} tokens of running text.")
        return summary

    def source_segments(self, pair: Pair) -> List[str]:
        first, *others = pair.segments or [pair.source]
        return [self.prefix + first, *others]

    def instances(self, pairs: List[Pair], longest: List[int]) -> Iterator[TextInstance]:
        """Instances for pairs that a summary has covered."""
        if self.corruption is not None:
            return (self._corrupted(self.corruption, pair, longest) for pair in pairs)
        return (
            self.instance(pair, [row.ids for row in rows], longest)
            for pair, *rows in zip(pairs, *self._encode(pairs))
        )

    def instance(self, pair: Pair, sides: Sequence[List[int]], longest: List[int]) -> TextInstance:
        """`sides` are the source's ids and, if there is one, the target's."""
        tokenizer = self.sources.tokenizer
        fields: Dict[str, Field] = {
            name: TokenIdsField(ids, tokenizer.pad_id)
            for name, ids in zip(("source_tokens", "target_tokens"), sides)
        }
        fields["metadata"] = UnsizedMetadataField(
            {
                "source": pair.source,
                "references": pair.references if len(sides) > 1 else [],
                "part": pair.part,
                "labels": self.labels,
                "choices": pair.choices,
                "target_prefix": pair.target_prefix,
                "carried": pair.carried or {},
                "tokenizer": tokenizer.fingerprint,
                "longest": longest,
                "blank": not (pair.source.strip() or pair.tokens),
                "filler": pair.filler,
            }
        )
        return TextInstance(fields)

    def _encode(self, pairs: List[Pair]) -> List[List[Encoded]]:
        sides = [self.sources.encode(list(map(self.source_segments, pairs)))]
        if self.format.needs_targets:
            sides.append(self.targets.encode([pair.references[:1] for pair in pairs]))
        return sides

    def _corrupted(self, spans: SpanCorruption, pair: Pair, longest: List[int]) -> TextInstance:
        draw = partial(spans.corrupt, pair.tokens)
        if self.fresh_spans:
            instance = self.instance(pair, draw(random.getrandbits(64)), longest)
            instance.redraw = draw
            return instance
        sides = draw(zlib.crc32(bytes(pair.tokens)))
        source = self.sources.tokenizer.decode(sides[:1], keep_sentinels=True)[0]
        references = self.sources.tokenizer.decode(sides[1:])
        return self.instance(pair._replace(source=source, references=references), sides, longest)


def _grouped(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """One pair for each source, with the references of all its rows."""
    groups: Dict[str, Pair] = {}
    for pair in pairs:
        groups.setdefault(pair.source, pair._replace(references=[])).references.extend(
            pair.references
        )
    yield from groups.values()


def _labels(given: Any, tokenizer: TextTokenizer) -> Optional[Dict[str, str]]:
    """`target_labels`, as a map from a stored target to its text."""
    if given is None:
        return None
    items = given.items() if isinstance(given, dict) else zip(as_list(given), as_list(given))
    # AllenNLP turns the text "None" into None, and `str` turns it back.
    labels = {str(stored).strip(): str(text).strip() for stored, text in items}
    texts = list(dict.fromkeys(labels.values()))
    if len(texts) < 2 or not all(texts):
        raise InputError(
            f"`target_labels` is {given!r}. Give two or more texts, as in ['no', 'yes'], or what "
            "the stored targets stand for, as in {'0': 'no', '1': 'yes'}."
        )
    seen: Dict[tuple, str] = {}
    for text, ids in zip(texts, tokenizer.encode(texts)):
        if seen.setdefault(tuple(ids), text) != text:
            raise InputError(
                f"The `target_labels` {seen[tuple(ids)]!r} and {text!r} have the same tokens, so "
                "the model cannot tell them apart. Let them stand for other texts."
            )
    return labels
