"""A text as its sentences and what stands between them, and their outputs as one text again."""

from typing import Callable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import regex
import sentencex

Span = Tuple[int, int]

# Where the instruction names one of these, its abbreviations count in place of English ones.
_LANGUAGES = dict(
    pair.split(":")
    for pair in """arabic:ar bulgarian:bg catalan:ca danish:da dutch:nl finnish:fi french:fr
    german:de greek:el hindi:hi italian:it polish:pl portuguese:pt russian:ru slovak:sk spanish:es
    """.split()
)
_LINE = regex.compile(r"[^\t\n\r\v\f\x1c-\x1e\x85\u2028\u2029]+")
_PARAGRAPH = regex.compile(r"(?<![^\r\n])(?:[ \t>]*+[^\s>][^\r\n]*+(?:\r\n?|\n)?)++")
_BREAK = regex.compile(r"((?<![ \t])[ \t]*+(?:\r\n?|\n)[ \t>]*+)")
_ITEM = regex.compile(r"[ \t>]*+(?:(?:[-*+\u2022\u2013\u2014]|\(?(?:\d{1,2}|[a-z])[.)])\s|[#|])")
_HEADING_OR_ROW = regex.compile(r"[ \t>]*+[#|]")
_ENDED = regex.compile(r"[\p{Sentence_Terminal}:\uff1a][\p{Pe}\p{Pf}\p{Pi}\"']*$")
_END_WITHIN = regex.compile(r"\p{Ll}{2}[.!?] +\p{Lu}")
_UNCAPITALISED = regex.compile(r"\P{L}{0,2}[\p{Ll}\p{Lo}]")
_FIRST_WORD = regex.compile(r"\S{0,20}")
_NO_SPACE = regex.compile(r"(?<=\p{L}-|[\p{Han}\p{Hiragana}\p{Katakana}\u3001\u30fc\uff0c])")
_NARROWEST_WRAP, _WIDEST_VERSE = 40, 60  # characters
_MARGIN = regex.compile(r"(?:\s|[-*#>\u2022]+\s)*+")  # indentation, and a list's marks
_ITEM_LETTER = regex.compile(r" *+\(?[a-z]\)(?!\S)|")
_LETTER = regex.compile(r"\p{L}")
_QUOTE = regex.compile('["\u201c\u201d\u201e\xab\xbb]')
# sentencex would read these as abbreviations, as in "without me. Sorry", for Maine.
_LAST_WORD = regex.compile(r"(?<= )(?!vs\.|cf\.|viz\.|incl\.)[a-z]{2,}+(?=\. +\p{Lu})")
_CLOSING = regex.compile(r'["\u201c\u201d\xab\xbb]++(?=\s|$)| ?\xbb(?=\s|$)|\u201d')
_GOES_ON = regex.compile(r"\s*\p{Ll}")
# Where to cut a long sentence, best first: after a clause, a word or a whole character.
_CUTS = [regex.compile(p) for p in (r"[,;:]\s|[\u3001\uff0c\uff1b]", r"\s", r"\X")]
_UNSPACED_END = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\u3001\u3002\u30fc\uff01\uff0c\uff1f]\P{L}*$"
)
_WINDOW = 1000  # characters; on Python 3.8, sentencex takes the square of a text's length


class Document(NamedTuple):
    sources: List[Sequence[int]]  # of its sentences, each in its frame
    gaps: List[str]  # before each sentence, and after the last
    was_cut: bool = False  # only where the limit has no room for a single character

    def continued(self, index: int, output: str) -> str:
        """The output of a sentence, and what follows it. Its own script decides on a space."""
        gap = self.gaps[index + 1]
        if index + 1 < len(self.sources) and not gap.strip(" "):
            gap = "" if _UNSPACED_END.search(output[-40:]) else gap or " "
        return output + gap

    def joined(self, outputs: Sequence[str]) -> str:
        return self.gaps[0] + "".join(self.continued(*each) for each in enumerate(outputs))


def split(
    text: str, language: str = "", fits: Optional[Callable[[str], bool]] = None
) -> Tuple[List[str], List[str]]:
    """The sentences, in pieces that `fit`, and the gaps around them. Together they are the text.

    A tab or a line break ends a sentence, unless prose is wrapped there. What has no letter, such
    as a list's number, is part of a gap. `language` is an English name.
    """
    spans: List[Span] = []
    language = _LANGUAGES.get(language.lower(), "en")
    flowing = _PARAGRAPH.sub(lambda paragraph: _flowing(paragraph[0]), text)
    for line in _LINE.finditer(flowing):
        first = start = line.start() + _ITEM_LETTER.match(line[0]).end()
        for end in _sentence_ends(flowing[first : line.end()], language):
            spans += _pieces(flowing, start, first + end, fits or bool)
            start = first + end
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    gaps = [text[start:end] for start, end in zip(edges[::2], edges[1::2])]
    return [text[start:end] for start, end in spans], gaps


def unwrapped(sentence: str) -> str:
    """On one line. After a hyphen, or in a script without spaces, a break leaves no space."""
    return _BREAK.sub(lambda at: "" if _NO_SPACE.match(sentence, at.start()) else " ", sentence)


def _flowing(paragraph: str) -> str:
    """With spaces in place of the breaks that only wrap it, so that every character stays put."""
    parts = _BREAK.split(paragraph)
    lines, breaks = list(filter(None, parts[::2])), parts[1::2]
    ends_within = bool(_END_WITHIN.search(paragraph))
    if len(lines) < 2 or not (ends_within or any(map(_ENDED.search, lines))):  # a bare list
        return paragraph
    margins = [_MARGIN.match(lines[0])[0], *breaks]
    width, capitalised = max(map(len, lines)), []
    # Every line of verse has a capital. Where every line of prose has one, it needs another sign.
    is_prose = width > _WIDEST_VERSE and (ends_within or (len(lines) == 2 and lines[0][-1] != ","))
    for number, (line, following) in enumerate(zip(lines, lines[1:])):
        needed = len(margins[number]) + len(line) + 1 + len(_FIRST_WORD.match(following)[0])
        is_apart = _ITEM.match(following) or _HEADING_OR_ROW.match(line)
        is_apart = is_apart or margins[number].count(">") != breaks[number].count(">")
        if is_apart or needed < _NARROWEST_WRAP:
            continue
        if not _UNCAPITALISED.match(following):
            # A full stop may be that of "Dr.", which is for sentencex to say.
            if needed > 0.9 * width and (line.endswith(".") or not _ENDED.search(line)):
                capitalised.append(number)
        elif not _ENDED.search(line):
            is_prose, parts[2 * number + 1] = True, " " * len(breaks[number])
    for number in capitalised if is_prose else ():
        parts[2 * number + 1] = " " * len(breaks[number])
    return "".join(parts)


def _sentence_ends(line: str, language: str) -> Iterator[int]:
    # sentencex takes a quotation for one sentence, however long, so it is not shown the marks.
    plain, start = _QUOTE.sub(" ", line), 0
    if language == "en":
        plain = _LAST_WORD.sub(lambda word: "x" * len(word[0]), plain)
    while start < len(line):
        window, place, ends = plain[start : start + _WINDOW], 0, []
        # It may trim what it returns, so only the places are taken from it.
        for sentence in filter(None, map(str.strip, sentencex.segment(language, window))):
            if sentence in window[place:]:
                place = window.index(sentence, place) + len(sentence)
                ends.append(start + place)
        for end in ends[:-1]:
            closing = _CLOSING.match(line, end)
            if not (closing and _GOES_ON.match(line, closing.end())):
                yield closing.end() if closing else end
        if start + _WINDOW >= len(line):
            break
        start = ends[-2] if len(ends) > 1 else start + _WINDOW // 2
    yield len(line)


def _pieces(text: str, start: int, end: int, fits: Callable[[str], bool]) -> List[Span]:
    """Halves a sentence until each piece fits."""
    start = _MARGIN.match(text, start, end).end()
    piece = text[start:end].rstrip()
    if not _LETTER.search(piece):
        return []
    end, middle, reach = start + len(piece), len(piece) // 2, min(len(piece) // 3 + 1, _WINDOW)
    for pattern in () if fits(piece) else _CUTS:
        near = pattern.finditer(piece, max(middle - reach, 0), middle + reach)
        cuts = [found.end() for found in near if found.end() < len(piece)]
        if cuts:
            cut = start + min(cuts, key=lambda place: abs(place - middle))
            return _pieces(text, start, cut, fits) + _pieces(text, cut, end, fits)
    return [(start, end)]
