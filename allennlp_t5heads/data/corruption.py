"""T5's pretraining task: spans of raw text give way to sentinels, and the target lists them."""

import random
from array import array
from itertools import count
from typing import Callable, Iterable, Iterator, List, Sequence, Tuple

from allennlp_t5heads.data.encoding import Encoded
from allennlp_t5heads.data.pairs import Pair, in_chunks
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization import TextTokenizer


class SpanCorruption:
    """Section 3.1.4 of Raffel et al., 2020. Lengths depend on the window alone, not on the draw."""

    def __init__(
        self,
        keys: object,
        tokenizer: TextTokenizer,
        prefix: str,
        source_limit: int,
        target_limit: int,
    ) -> None:
        # As in pretraining, where ByT5's spans were 20 bytes long.
        usual = {"density": 0.15, "mean_length": 20 if tokenizer.spec.model is None else 3}
        given = {**usual, **keys} if isinstance(keys, dict) else {}
        numbers = [value for value in given.values() if type(value) in (int, float)]
        if not (len(given) == len(numbers) == 2 and 0 < numbers[0] < 1 and numbers[1] >= 1):
            raise InputError(
                f"`span_corruption` is {keys!r}. It takes a `density` between 0 and 1 and a "
                "`mean_length` of 1 or more, such as {density: 0.15, mean_length: 3}."
            )
        if not tokenizer.sentinels:
            raise InputError(
                "`span_corruption` needs the sentinels <extra_id_0>, <extra_id_1> and so on, which "
                "this tokenizer lacks. Add them with `allennlp t5heads add-tokens`, or give "
                "`train-tokenizer` --sentinels 100."
            )
        self.density, self.mean_length = numbers
        self._sentinels, self._end_id = tokenizer.sentinels, tokenizer.eos_id
        self._source_start = tokenizer.encode([prefix])[0][:-1]
        self._target_start = tokenizer.start_ids

        def fits(length: int) -> bool:
            source, target = self.lengths(length)
            is_short = source <= source_limit and target <= target_limit
            return is_short and self._counts(length)[1] <= len(self._sentinels)

        self.window = next(length for length in count(2) if not fits(length)) - 1
        if self.window < 2:
            raise InputError("No span fits. Raise `source_max_tokens` and `target_max_tokens`.")

    def lengths(self, window: int) -> Tuple[int, int]:
        """Of the source and the target that a window of so many tokens gives."""
        hidden, spans = self._counts(window)
        source = len(self._source_start) + window - hidden + spans + 1
        return source, len(self._target_start) + hidden + spans + 1

    def corrupt(self, tokens: Sequence[int], seed: int) -> Tuple[List[int], List[int]]:
        """A source and a target. Kept and hidden spans alternate, and a kept one comes first."""
        draw = random.Random(seed)
        hidden, spans = self._counts(len(tokens))
        source, target, position = list(self._source_start), list(self._target_start), 0
        lengths = zip(_split(len(tokens) - hidden, spans, draw), _split(hidden, spans, draw))
        for sentinel, (kept, dropped) in zip(self._sentinels, lengths):
            source += [*tokens[position : position + kept], sentinel]
            target += [sentinel, *tokens[position + kept : position + kept + dropped]]
            position += kept + dropped
        return [*source, self._end_id], [*target, self._end_id]

    def _counts(self, window: int) -> Tuple[int, int]:
        """The hidden tokens and the spans."""
        hidden = min(max(round(window * self.density), 1), window - 1)
        return hidden, min(max(round(hidden / self.mean_length), 1), window - hidden)


def windows(
    lines: Iterable[Pair], tokenizer: TextTokenizer, length: int, on_line: Callable
) -> Iterator[Pair]:
    """The lines as one running text, in windows of `length` tokens. The last may be shorter."""
    tokens, separator = array("i"), ""
    for chunk in in_chunks(lines):
        texts = [separator + chunk[0].source, *("\n" + pair.source for pair in chunk[1:])]
        separator = "\n"
        for pair, ids in zip(chunk, tokenizer.encode(texts)):
            on_line(pair.source, Encoded(ids, False), pair)
            tokens.extend(ids[len(tokenizer.start_ids) : -1])
            while len(tokens) >= length:
                yield Pair("", [], pair.line, pair.path, tokens=tokens[:length])
                del tokens[:length]
    if len(tokens) > 1:  # one to keep and one to hide
        yield Pair("", [], pair.line, pair.path, tokens=tokens)


def _split(total: int, parts: int, draw: random.Random) -> List[int]:
    """`parts` positive lengths that add up to `total`, with every such split equally likely."""
    cuts = [0, *sorted(draw.sample(range(1, total), parts - 1)), total]
    return [end - start for start, end in zip(cuts, cuts[1:])]
