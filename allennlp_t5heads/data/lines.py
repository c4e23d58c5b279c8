"""Text files as streams of lines: plain or gzipped, with a limit on the size of a record."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from contextlib import nullcontext
from typing import Any, Callable, Iterable, Iterator, List, TypeVar

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

RECORD_LIMIT = 1_000_000  # characters
DEFAULT_ENCODING = "utf-8-sig"
SURROGATE = re.compile("[\ud800-\udfff]")  # half a character, which no tokenizer takes

T = TypeVar("T")


def read_lines(path: PathLike, encoding: str = DEFAULT_ENCODING) -> Iterator[str]:
    """The lines of a file, or of standard input for "-", without their ends."""
    return map(bare, stored_lines(path, encoding))


def bare(line: str) -> str:
    # Files joined with `cat` have a byte-order mark at each seam.
    return line.rstrip("\r\n").lstrip("\ufeff")


def stored_lines(path: PathLike, encoding: str, newline: str = "\n") -> Iterator[str]:
    """The lines with their ends, and with UTF-8's byte-order mark.

    LF and CRLF end a line, and CR only in a file without those. Corpora hold stray carriage
    returns, form feeds and U+2028, and splitting at one would put parallel files out of step.
    """
    longest = RECORD_LIMIT + len("\ufeff\r\n")
    for number, line in enumerate(pieces(path, encoding, longest, newline), start=1):
        if number == 1 and "\0" in line:  # Such a file may decode to nonsense without an error.
            raise InputError(
                f"{path}, line 1: there are NUL characters, so this is a binary file or UTF-16. "
                "Save it as UTF-8 text, or set the reader's `encoding`. A gzip file's name must "
                "end in .gz."
            )
        if number == 1 and not line.endswith("\n") and "\r" in line.rstrip("\r"):
            if not os.path.isfile(path):  # A pipe cannot be read again.
                raise InputError(f"{path}: lines end in CR alone. Give it as a file.")
            yield from stored_lines(path, encoding, "\r")
            return
        if len(line) > RECORD_LIMIT and len(bare(line)) > RECORD_LIMIT:
            raise too_long(f"{path}, line {number}")
        yield line


def pieces(path: PathLike, encoding: str, size: int = 8192, newline: str = "\n") -> Iterator[str]:
    """A file's lines, or standard input's for "-". One of over `size` characters is in pieces."""
    opener: Any = gzip.open if os.fspath(path).lower().endswith(".gz") else open
    line = 1
    try:
        encoding = "UTF-8" if is_utf8(encoding) else encoding
        with nullcontext(sys.stdin.buffer) if path == "-" else opener(path, "rb") as file:
            stream = io.TextIOWrapper(file, encoding, newline=newline)
            try:
                while piece := stream.readline(size):
                    yield piece
                    line += piece.endswith(newline)
            finally:
                stream.detach()  # or it would close standard input
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # Its block of bytes began on this line.
            line += error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{path}, line {line}: this is not {encoding} text. Save the file as UTF-8 text, or "
            'name its encoding, such as "cp1252" or "utf-16", in the reader\'s `encoding` or with '
            "--encoding."
        ) from None
    except LookupError:
        raise InputError(f'encoding "{encoding}" is unknown. Try "utf-8" or "cp1252".') from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def chunks(items: Iterable[T], count: int, size: Callable[[T], int]) -> Iterator[List[T]]:
    """Groups of `count` items, or of fewer if their `size` in characters reaches the limit."""
    chunk: List[T] = []
    characters = 0
    for item in items:
        chunk.append(item)
        characters += size(item)
        if len(chunk) == count or characters >= RECORD_LIMIT:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def extension(path: PathLike) -> str:
    """The extension that names a file's format: ".tsv" for "Train.TSV.gz"."""
    stem, last = os.path.splitext(os.fspath(path).lower())
    return os.path.splitext(stem)[1] if last == ".gz" else last


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}: the record is over the limit of {RECORD_LIMIT:,} characters. "
        "Split it or remove it."
    )


def excerpt(text: str, length: int = 120) -> str:
    """The start of a user's text, quoted so that tabs and line breaks show in a message."""
    return repr(text if len(text) <= length else text[:length] + "...")
