"""The lines of a text file, whatever its encoding, line ends and compression."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import TextIO

from legato.corpus import limits
from legato.corpus.compression import first_bytes, open_bytes
from legato.corpus.encoding import encoding_of, is_binary
from legato.corpus.rows import Rejected
from legato.corpus.source import Reading
from legato.errors import LegatoError

BROKEN = "\udcff"  # stands for bytes that the encoding does not allow; no decoder gives it otherwise
codecs.register_error("legato-mark", lambda error: (BROKEN, error.end))

Line = tuple[int, str]


@contextmanager
def open_text(path: Path, reading: Reading) -> Iterator[TextIO]:
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding_of(path, reading.corpus.encoding), "legato-mark")


def numbered_lines(path: Path, reading: Reading) -> Iterator[Line | Rejected]:
    """The lines that are not blank, numbered from 1. Tabs at their ends stay: they mark empty cells."""
    with open_text(path, reading) as file:
        for number in count(1):
            if not (raw := file.readline(limits.LINE + 1)):
                return
            if len(raw) > limits.LINE:
                raise LegatoError(
                    f"{path}, line {number}: the line is longer than {limits.LINE:,} characters, which is "
                    "the limit. A manifest has one clip on each line."
                )
            # Files joined by `cat` have marks in the middle, and DOS programs end a file with Ctrl-Z.
            line = raw.strip("\ufeff\x1a\n")
            if BROKEN in line or "\0" in line:
                yield Rejected(path, number, "line is not valid text", f"read as {file.encoding}")
            elif line.strip():
                yield number, line


def first_lines(path: Path, reading: Reading, most: int = 200) -> list[Line]:
    """For telling formats apart. A folder or a binary file has none."""
    head = first_bytes(path, 2**10)
    if not head or is_binary(head):
        return []
    return [line for line in islice(numbered_lines(path, reading), most) if isinstance(line, tuple)]


def whole_text(path: Path, reading: Reading, limit: int = limits.LINE) -> str:
    with open_text(path, reading) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise LegatoError(f"{path} is longer than {limit:,} characters, the limit for a file of its kind.")
    if BROKEN in text:
        raise LegatoError(f"{path} is not valid {file.encoding}. Name its encoding with --encoding.")
    return text.lstrip("\ufeff")
