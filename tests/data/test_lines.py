import gzip
import io
import tracemalloc

import pytest

from allennlp_t5heads.data.lines import RECORD_LIMIT, read_lines
from allennlp_t5heads.errors import InputError


def lines_of(tmp_path, content, name="file.txt", **kwargs):
    (tmp_path / name).write_bytes(content)
    return list(read_lines(tmp_path / name, **kwargs))


def test_only_real_line_ends_split(tmp_path):
    odd = "a\rb\x0bc\x0cd\x1ce\x85f\u2028g\u2029h"
    assert lines_of(tmp_path, f"{odd}\r\n\n last ".encode()) == [odd, "", " last "]


def test_cr_ends_the_lines_of_a_file_without_lf(tmp_path, monkeypatch):
    assert lines_of(tmp_path, b"a\r\rb") == ["a", "", "b"]
    assert lines_of(tmp_path, (b"a" * 999 + b"\r") * 1100) == ["a" * 999] * 1100
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a\rb")))
    with pytest.raises(InputError, match="CR alone"):
        list(read_lines("-"))


def test_byte_order_marks_vanish_also_from_joined_files(tmp_path):
    assert lines_of(tmp_path, "\ufeffa\n\ufeffb\n".encode(), encoding="utf-8") == ["a", "b"]


def test_standard_input_is_decoded_and_left_open(monkeypatch):
    stdin = io.TextIOWrapper(io.BytesIO("grün\r\nblau".encode()), encoding="ascii")
    monkeypatch.setattr("sys.stdin", stdin)
    assert list(read_lines("-")) == ["grün", "blau"]
    assert not stdin.closed


def test_a_named_encoding_is_used(tmp_path):
    assert lines_of(tmp_path, "grün\r\n".encode("utf-16"), encoding="utf-16") == ["grün"]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", b"a line\n" * 5000 + "grün\n".encode("cp1252"), "line 5001: .*`encoding`"),
        ("a.txt", "a\n".encode("utf-16"), "line 1: .*utf-16"),
        ("a.txt", "a\n".encode("utf-16-le"), "NUL.*UTF-16"),
        ("a.gz", b"plain", "not a whole gzip file"),
        ("a.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-9], "not a whole gzip file"),
    ],
    ids=["cp1252", "utf-16", "utf-16 without a mark", "not gzip", "cut gzip"],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        lines_of(tmp_path, content, name)


def test_a_missing_file_and_an_unknown_encoding(tmp_path):
    with pytest.raises(InputError, match="absent.txt cannot be read"):
        list(read_lines(tmp_path / "absent.txt"))
    with pytest.raises(InputError, match='"ansi-ish" is unknown'):
        lines_of(tmp_path, b"a", encoding="ansi-ish")


def test_the_limit_counts_characters_without_the_line_end(tmp_path):
    longest = "é" * RECORD_LIMIT
    assert lines_of(tmp_path, f"{longest}\r\nb".encode()) == [longest, "b"]
    with pytest.raises(InputError, match="line 2: .*1,000,000 characters"):
        lines_of(tmp_path, f"a\n{longest}é\n".encode())


def test_a_huge_line_is_refused_without_being_read(tmp_path):
    path = tmp_path / "huge.txt.gz"
    path.write_bytes(gzip.compress(b"a" * RECORD_LIMIT) * 100)
    tracemalloc.start()
    with pytest.raises(InputError, match="line 1: .*limit"):
        list(read_lines(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * RECORD_LIMIT
