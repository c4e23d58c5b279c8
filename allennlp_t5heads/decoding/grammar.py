"""Which tokens keep an output within a JSON schema or a regular expression, by llguidance.

The grammar describes the decoded text, in which a first token has lost its leading space. So the
first mask comes from a vocabulary of first spellings, and that token is then fed in as bytes.
Any split of the text into tokens is allowed, so a model keeps the one that it was trained on.
"""

import json
from contextlib import suppress
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any, Iterable, Iterator, List, Optional, Sequence, Tuple

import numpy
import regex

from allennlp_t5heads.compat import import_llguidance
from allennlp_t5heads.decoding.grammar_source import from_regex, from_schema
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.engine.rows import is_set
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization import TextTokenizer
from allennlp_t5heads.tokenization.tokenizer import add_tokens_remedy

_TEXT_BYTES = [bytes([byte]) for byte in range(0xF5)]  # No UTF-8 text holds a higher one.
_MOST_LEXER_STATES = 50_000  # of 1 to 2 kB each, for one request
_MOST_CLASSES = 500  # that are searched for a character which the tokenizer lacks


class _Spellings:
    """A vocabulary as llguidance reads it. Ids past the tokenizer's stand for single bytes."""

    bos_token_id = None

    def __init__(self, spellings: List[bytes], end: int) -> None:
        self.eos_token_id, self._first_byte = end, len(spellings)
        self.tokens = [*spellings, *_TEXT_BYTES]

    def __call__(self, text: bytes) -> List[int]:
        return [self._first_byte + byte for byte in text]


class _Vocabulary:
    def __init__(self, tokenizer: TextTokenizer) -> None:
        library, self.size, self.end = import_llguidance(), len(tokenizer), tokenizer.eos_id
        self.start_ids = tuple(tokenizer.start_ids)
        later = [text if text < b"\xf5" else b"" for text in tokenizer.token_bytes()]
        spaced = [token for token, text in enumerate(later) if text[:1] == b" "]
        self.first = list(later)
        for token, text in zip(spaced, tokenizer.decode([token] for token in spaced)):
            if not text.startswith(" "):
                self.first[token] = text.encode()
        # A lone space that vanishes at the start, as before a brace. Decoders disagree about a
        # second space after it, so none may follow.
        self.vanishing = [token for token in spaced if not self.first[token]]
        self.spaced = spaced
        self.as_bytes = _Spellings(later, self.end)
        # A grammar that allows all of a slice is spared the walk over its tokens.
        slices = [*library.LLTokenizer.general_slices(), "[a-zA-Z ]{1,10}", "[a-zA-Z ]{1,30}"]
        self.later_tokens, self.first_tokens = (
            library.LLTokenizer(library.TokenizerWrapper(spellings), slices=slices)
            for spellings in (self.as_bytes, _Spellings(self.first, self.end))
        )
        self._pieces = set(later)

    def writes(self, text: str) -> bool:
        return all(
            code in self._pieces or all(_TEXT_BYTES[byte] in self._pieces for byte in code)
            for code in map(str.encode, text)
        )

    @cached_property
    def alphabet(self) -> str:
        """The characters that are tokens by themselves."""
        texts = (piece.decode(errors="ignore") for piece in self._pieces)
        return "".join(text for text in texts if len(text) == 1 and self.writes(text))


_vocabulary_for = lru_cache(maxsize=2)(_Vocabulary)


class Grammar:
    """A schema or an expression, compiled for one tokenizer. It never changes."""

    def __init__(self, tokenizer: TextTokenizer, schema: Optional[str], pattern: Optional[str]):
        self.name = "regex" if schema is None else "json_schema"
        self.vocabulary = vocabulary = _vocabulary_for(tokenizer)
        self._source = from_regex(pattern or "") if schema is None else from_schema(schema)
        self.matcher = self._compiled(vocabulary.later_tokens)
        self.first = self._bits(self._compiled(vocabulary.first_tokens))
        self.after_space = self._bits(self.matcher.deep_copy())
        self.after_space[vocabulary.spaced] = False
        self.first[vocabulary.vanishing] = self.after_space.any()

    def _compiled(self, tokens: Any) -> Any:
        library = import_llguidance()
        limits = library.LLParserLimits(max_lexer_states=_MOST_LEXER_STATES, verbose_errors=False)
        # Where only one text can follow, the library would also choose its tokens.
        lark = f'%llguidance {{"no_forcing": true}}\nstart: {self._source.rule}'
        matcher = library.LLMatcher(tokens, lark, log_level=0, limits=limits)
        self.check(matcher)
        for warning in matcher.get_grammar_warnings():
            raise InputError(f"{self.name} cannot be followed in full: {warning}. Change it.")
        return matcher

    def _bits(self, matcher: Any) -> numpy.ndarray:
        mask = numpy.frombuffer(matcher.compute_bitmask(), numpy.uint8)
        self.check(matcher)
        return numpy.unpackbits(mask, count=self.vocabulary.size, bitorder="little")

    def check(self, matcher: Any) -> None:
        if not matcher.is_error():
            return
        # The library's message quotes our Lark source, and suggests options that loosen a schema.
        reason = regex.split(r"\n +1 \| %ll|\n<non-verbose|\. Enable '", matcher.get_error())[0]
        reason = regex.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", reason)
        reason = " ".join(reason.rpartition("\nerror: ")[2].split())
        if reason.startswith("NoExtension"):
            reason = "no text conforms to it"
        reason = reason if len(reason) < 300 else f"{reason[:150]} ... {reason[-150:]}"
        raise InputError(f"{self.name} cannot be followed: {reason}. Correct or simplify it.")

    def matches(self, text: str) -> bool:
        tokens = [*self.vocabulary.as_bytes(text.encode()), self.vocabulary.end]
        return self.matcher.deep_copy().validate_tokens(tokens) == len(tokens)

    def cursor(self, size: int, model_name: str) -> "Cursor":
        if self._lacking:
            raise InputError(
                f"{self.name} needs {self._lacking!r}, which the model's tokenizer lacks. "
                + add_tokens_remedy(model_name, self._lacking)
            )
        return Cursor(self, size)

    @cached_property
    def _lacking(self) -> str:
        """Without these, a name or a value could never be written, or only begun."""
        vocabulary = self.vocabulary
        if vocabulary.writes("{}\\\n\x00\xe4\u4e00\U0001f999"):  # It falls back on bytes.
            return ""

        def spelled(text: str) -> str:
            return text if self.name == "regex" else json.dumps(text, ensure_ascii=False)[1:-1]

        parts = self._source.classes - {"."}
        needed = self._source.characters.union(*(spelled(part) for part in parts if len(part) == 1))
        alphabet = "".join(each for each in vocabulary.alphabet if spelled(each) == each)
        for part in sorted(part for part in parts if len(part) > 1)[:_MOST_CLASSES]:
            with suppress(regex.error):  # Only llguidance knows it, and its mask decides.
                if not regex.search(part, alphabet):
                    found = regex.search(part, _every_character())
                    needed.update(spelled(found[0]) if found else "")
        return "".join(sorted(each for each in needed if not vocabulary.writes(each)))


@lru_cache(maxsize=None)
def _every_character() -> str:
    return "".join(map(chr, [*range(0x21, 0xD800), *range(0xE000, 0x20000), *range(0x21)]))


def grammar_for(tokenizer: TextTokenizer, options: SearchOptions) -> Grammar:
    """Requests with the same schema or expression share one grammar."""
    return _grammars(tokenizer, options.json_schema, options.regex)


_grammars = lru_cache(maxsize=32)(Grammar)


class Cursor:
    """One job's place in a grammar. It steps back and forth between beams, samples and guesses."""

    def __init__(self, grammar: Grammar, size: int) -> None:
        self.name, self._grammar, self._vocabulary = grammar.name, grammar, grammar.vocabulary
        self._matcher, self._size = grammar.matcher.deep_copy(), size
        self._fed: Tuple[int, ...] = ()

    def can_begin(self, tokens: Sequence[int]) -> bool:
        written = tuple(tokens[len(self._vocabulary.start_ids) :])
        steps = ((self.allowed(written[:count]), token) for count, token in enumerate(written))
        return all(is_set(mask, token) for mask, token in steps)

    def allowed(self, tokens: Sequence[int]) -> numpy.ndarray:
        """The mask after allowed `tokens`. No search offers the ids that stand for bytes."""
        mask = self._follow(tokens)
        if mask is None:
            mask = self._sized(self._matcher.compute_bitmask())
            self._grammar.check(self._matcher)
        return mask

    def accepted(self, tokens: Sequence[int], candidates: Iterable[int]) -> Iterator[bool]:
        """What the mask would say of each, at a small part of its cost."""
        mask = self._follow(tokens)
        for token in candidates:
            if mask is not None:
                yield is_set(mask, token)
            elif token == self._vocabulary.end:
                yield self._matcher.is_accepting()
            else:
                yield self._matcher.validate_tokens([token]) == 1

    def _follow(self, tokens: Sequence[int]) -> Optional[numpy.ndarray]:
        """Move the matcher past `tokens`, or at an output's edges give the mask without it."""
        vocabulary, tokens = self._vocabulary, tuple(tokens)
        starts = vocabulary.start_ids
        if len(tokens) < len(starts) and tokens == starts[: len(tokens)]:
            bits = self._grammar.first * (not tokens)  # The model may leave its start tokens out.
            bits[starts[len(tokens)]] = True
            return self._packed(bits)
        if starts and tokens[: len(starts)] == starts:
            tokens = tokens[len(starts) :]
        if not tokens:
            return self._packed(self._grammar.first)
        if tokens[-1] == vocabulary.end:  # A guess ran past the end.
            return self._packed(numpy.zeros(1, bool))
        opening = vocabulary.first[tokens[0]]
        if len(tokens) == 1 and not opening:
            return self._packed(self._grammar.after_space)
        self._move_to((*vocabulary.as_bytes(opening), *tokens[1:]))
        return None

    def _move_to(self, tokens: Tuple[int, ...]) -> None:
        fed = self._fed
        shared = len(fed if fed == tokens[: len(fed)] else commonprefix([fed, tokens]))
        if shared < len(fed):
            self._matcher.rollback(len(fed) - shared)
        self._matcher.consume_tokens(tokens[shared:])
        self._fed = tokens

    def _packed(self, bits: numpy.ndarray) -> numpy.ndarray:
        return self._sized(numpy.packbits(bits, bitorder="little").tobytes())

    def _sized(self, mask: bytes) -> numpy.ndarray:
        length = -(-self._size // 8)
        return numpy.frombuffer(mask.ljust(length, b"\0"), numpy.uint8, length)
