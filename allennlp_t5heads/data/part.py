"""One part of the data, with its own task and file layout: from entries to pairs, and on to ids."""

import random
import zlib
from functools import partial
from typing import Any, Dict, List, Mapping, Optional, Sequence

from allennlp.data import Field

from allennlp_t5heads.data.corruption import SpanCorruption
from allennlp_t5heads.data.documents import Document, split, unwrapped
from allennlp_t5heads.data.encoding import TOKEN_LIMIT, Encoded, SideEncoder
from allennlp_t5heads.data.fields import TextInstance, TokenIdsField, UnsizedMetadataField
from allennlp_t5heads.data.formats import Entry, FileFormat
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, excerpt
from allennlp_t5heads.data.pairs import Pair, Prompt, source_segments, with_options
from allennlp_t5heads.data.paths import as_list
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import Frame, Task
from allennlp_t5heads.tokenization import TextTokenizer

# What a reader's pairs are for.
TRAINING, SCORING, PREDICTION = "training", "scoring", "prediction"
# The reader's keys that say how a part's files are laid out. The others are the task's.
LAYOUT_KEYS = """source_field target_field source_suffix target_suffix encoding quoting sheet
    max_instances group_by_source span_corruption""".split()

_PRETRAINING_TOKENS = 512  # on each side of a corrupted window, where the task sets no limit
# A longer sentence is cut into pieces, so that its translation fits the usual `max_steps`.
_SENTENCE_TOKENS, _SENTENCE_BYTES = 160, 640


class Part:
    def __init__(
        self,
        task: Task,
        layout: Mapping[str, Any],
        role: str,
        tokenizer: TextTokenizer,
        model_name: str,
    ) -> None:
        self.task, self.template, self.role, self.tokenizer = task, task.template, role, tokenizer
        self.sources = SideEncoder("source", tokenizer, task.source_max_tokens, model_name)
        self.targets = SideEncoder("target", tokenizer, task.target_max_tokens, model_name)
        self.whole_targets = SideEncoder(
            "target", tokenizer, task.target_max_tokens, model_name, cuts=False
        )
        self._openings = SideEncoder(
            "source", tokenizer, task.source_max_tokens or TOKEN_LIMIT, model_name
        )
        self.format = FileFormat(
            source_field=layout["source_field"],
            target_fields=as_list(layout["target_field"]),
            source_suffix=layout["source_suffix"],
            target_suffixes=as_list(layout["target_suffix"]),
            encoding=layout["encoding"] or DEFAULT_ENCODING,
            quoting=layout["quoting"],
            sheet=layout["sheet"],
            no_answer=task.no_answer,
            strict=layout.get("strict", False),
            fields_required=layout.get("fields_required", False),
            labels=list(task.target_labels or ()),
        )
        # Beside a template, a `source_field` holds the source in one piece.
        has_fields = layout["source_field"] in (None, "source")
        self.fields = self.template.fields if self.template and has_fields else []
        self.max_instances = None if role == PREDICTION else layout["max_instances"]
        self.groups = role == SCORING and layout["group_by_source"]
        self.corruption = None
        if layout["span_corruption"] is not None and role != PREDICTION:
            if task.target_labels or layout["target_suffix"]:
                raise InputError(
                    "`span_corruption` makes its own targets, so it cannot go with `target_labels` "
                    "or `target_suffix`. Set them to null, or give each task a part of its own."
                )
            limits = task.source_max_tokens, task.target_max_tokens
            sizes = (limit or _PRETRAINING_TOKENS for limit in limits)
            spans = layout["span_corruption"]
            self.corruption = SpanCorruption(spans, tokenizer, task.source_prefix, *sizes)
        self.needs_targets = role != PREDICTION and self.corruption is None
        tokenizer.told_apart(task.label_texts)

    def entry(self, record: Any, path: str, line: int, needs_targets: bool) -> Entry:
        """A record that has the template's fields is read by them, whatever the layout says."""
        fields = self.template.fields if self.template and isinstance(record, dict) else []
        fields = fields if all(name in record for name in fields) else self.fields
        entry = self.format.entry(record, fields, path, line, needs_targets)
        return entry if fields else entry._replace(is_whole=True)

    def pair(self, entry: Entry, needs_targets: bool) -> Pair:
        segments = source_segments(entry, self.template)
        references = [self.target_text(target) for target in entry.targets]
        labels = self.task.target_labels
        for stored, text in zip(entry.targets, references if labels and needs_targets else ()):
            if labels and text not in labels.values():
                raise InputError(
                    f"{entry.place}: the target {excerpt(stored)} is not one of the "
                    f"`target_labels`, {excerpt(', '.join(labels), 300)}. Add it, correct it, or "
                    "set `target_labels` to null."
                )
        pair = Pair("".join(segments), references, entry.line, entry.path, entry.part, segments)
        if self.corruption is None:
            if self.role != PREDICTION or self.frame(pair) is None:
                self.sources.check(self.segments(pair), entry.place)
            self.targets.check(references[:needs_targets], entry.place)
        if labels and references:
            label = entry.targets[0].strip() if entry.number is None else entry.number
            pair = pair._replace(label=label)
        if self.role == TRAINING and needs_targets:
            return pair
        return with_options(pair, entry, needs_targets, self.format.target_fields)

    def target_text(self, stored: str) -> str:
        """What the model writes for a target."""
        text, labels = self.tokenizer.without_end(stored), self.task.target_labels
        if labels is None:
            return text
        return labels.get(stored.strip()) or labels.get(text.strip(), text.strip())

    def segments(self, pair: Pair) -> List[str]:
        first, *others = pair.segments or [pair.source]
        return [self.task.source_prefix + first, *others]

    def has_sentinels(self, side: Encoded) -> bool:
        return not self.tokenizer.sentinel_ids.isdisjoint(side.ids)

    def frame(self, pair: Pair) -> Optional[Frame]:
        """None if the task answers this source in one piece."""
        is_whole = pair.choices or pair.grammar or self.corruption
        return None if is_whole else self.task.frame(pair.segments or [pair.source])

    def document(self, pair: Pair) -> Optional[Document]:
        """None also where splitting would change nothing."""
        frame = self.frame(pair)
        if frame is None:
            return None
        self.sources.check_text(frame.text)
        before, text, after, language = frame
        fixed = len(self.tokenizer.encode([before + after])[0])
        room = _SENTENCE_BYTES if self.tokenizer.spec.model is None else _SENTENCE_TOKENS
        limit = min(fixed + room, self.task.source_max_tokens or TOKEN_LIMIT)
        if limit <= fixed:
            raise InputError(
                f"{excerpt(before + after)} leaves no room for a sentence within {limit} tokens. "
                "Raise `source_max_tokens`, or set `split` to 'none'."
            )

        def fits(piece: str) -> bool:
            if len(piece) > 32 * room:  # not worth tokenizing
                return False
            return len(self.tokenizer.encode([before + piece + after])[0]) <= limit

        sentences, gaps = split(text, language, fits)
        if not sentences and len(text.split()) > 1:  # The model would lose the numbers' layout.
            return Document([[]], [text, ""])
        if not sentences or unwrapped(sentences[0]) == text:
            return None
        rows = self.sources.encode_and_warn([[before, unwrapped(s), after] for s in sentences])
        return Document([row.ids for row in rows], gaps, any(row.was_cut for row in rows))

    def prompts(self, pairs: Sequence[Pair], splits: bool = True) -> List[Prompt]:
        """Warns of what is lost. A document loses nothing, though its own ids may be cut."""
        documents = [self.document(pair) if splits else None for pair in pairs]
        whole = [self.segments(pair) for pair, found in zip(pairs, documents) if found is None]
        rows = iter(self.sources.encode_and_warn(whole))
        return [
            self.prompt(pair, self._opening(pair) if document else next(rows), document)
            for pair, document in zip(pairs, documents)
        ]

    def _opening(self, pair: Pair) -> Encoded:
        return self._openings.encode([self.segments(pair)])[0]

    def prompt(self, pair: Pair, source: Encoded, document: Optional[Document] = None) -> Prompt:
        about = pair._asdict()
        del about["segments"], about["tokens"]  # The ids stand for them.
        about.update(
            labels=self.task.target_labels,
            numeric_labels=self.task.numeric_labels,
            no_answer=self.task.no_answer,
            source_truncated=source.was_cut,
            document=document,
            keep_sentinels=self.task.writes_sentinels or self.has_sentinels(source),
            blank=not (pair.source.strip() or pair.tokens),
        )
        return Prompt(source.ids, about)

    def instance(
        self, prompt: Prompt, targets: Sequence[Encoded], longest: List[int]
    ) -> TextInstance:
        """`targets` holds the target, if there is one."""
        sides = prompt.ids, *(target.ids for target in targets)
        fields: Dict[str, Field] = {
            name: TokenIdsField(ids, self.tokenizer.pad_id)
            for name, ids in zip(("source_tokens", "target_tokens"), sides)
        }
        about = {**prompt.about, "tokenizer": self.tokenizer.fingerprint, "longest": longest}
        return TextInstance({**fields, "metadata": UnsizedMetadataField(about)})

    def encode(self, pairs: Sequence[Pair]) -> List[Sequence[Encoded]]:
        """The sides of each pair. Prediction gets no ids for a source that it may split."""
        is_split = [self.role == PREDICTION and bool(self.frame(pair)) for pair in pairs]
        whole = [self.segments(pair) for pair, skip in zip(pairs, is_split) if not skip]
        rows = iter(self.sources.encode(whole))
        sides = [[Encoded([], False) if skip else next(rows) for skip in is_split]]
        if self.needs_targets:
            sides.append(self.targets.encode([pair.references[:1] for pair in pairs]))
        return list(zip(*sides))

    def instances(self, pairs: Sequence[Pair], longest: List[int]) -> List[TextInstance]:
        if self.corruption is not None:
            return [self._corrupted(self.corruption, pair, longest) for pair in pairs]
        instances = []
        for pair, (source, *targets) in zip(pairs, self.encode(pairs)):
            if not source.ids:
                (prompt,) = self.prompts([pair])
            else:
                document = None if self.role == TRAINING else self.document(pair)
                prompt = self.prompt(pair, source, document)
            instances.append(self.instance(prompt, targets, longest))
        return instances

    def _corrupted(self, spans: SpanCorruption, pair: Pair, longest: List[int]) -> TextInstance:
        """Training draws other spans in each epoch, and scoring always the same."""
        draw, is_fresh = partial(spans.corrupt, pair.tokens), self.role == TRAINING
        sides = draw(random.getrandbits(64) if is_fresh else zlib.crc32(bytes(pair.tokens)))
        if not is_fresh:
            source, target = self.tokenizer.decode(sides, keep_sentinels=True)
            pair = pair._replace(source=source, references=[target])
        first, second = (Encoded(ids, False) for ids in sides)
        instance = self.instance(self.prompt(pair, first), [second], longest)
        instance.redraw = draw if is_fresh else None
        return instance
