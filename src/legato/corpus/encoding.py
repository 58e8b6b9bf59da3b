"""Tells a text file's encoding, and refuses to guess where a guess could garble the text."""

import codecs
import re
from functools import lru_cache
from pathlib import Path

from legato.corpus.compression import first_bytes, open_bytes
from legato.errors import LegatoError
from legato.progress import note_once

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
EVIDENCE = 2**20  # bytes from the first line that is not ASCII onwards

# What other code pages look like when they are read as Windows-1252: a word with no plain letter, a symbol
# inside a word, or a capital accent after a small letter.
GARBLED = re.compile(r"[\xc0-\xff]{4}|[^\W\d][\u201a\u0192\u201e\u2020\u2021\u02c6\u2030\xa1-\xa9\xaf\xb1-\xb3\xb6\xb8\xb9\xbc-\xbf][^\W\d]|[a-z][\xc0-\xde\u0152\u0160\u017d\u0178]|\ufffd")  # fmt: skip  # noqa: E501


def encoding_of(path: Path, chosen: str | None) -> str:
    """A byte-order mark decides first, then the user's choice, then the bytes."""
    if marked := wide_or_marked(first_bytes(path, 2**10)):
        return marked
    if chosen is not None:
        try:
            b"a".decode(chosen, "ignore")
        except LookupError:
            raise LegatoError(f"Unknown --encoding {chosen!r}. Try a name such as cp1251.") from None
        return {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(
            codecs.lookup(chosen).name, chosen
        )  # no mark
    status = path.stat()
    return _from_bytes(path, status.st_size, status.st_mtime_ns)


def wide_or_marked(head: bytes) -> str | None:
    for mark, name in MARKS.items():
        if head.startswith(mark):
            return name
    # Paths and separators are ASCII, so in UTF-16 one byte of many pairs is zero.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > min(len(head) / 16, 7) and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def is_binary(head: bytes) -> bool:
    """A stray zero or two may be damage in a text."""
    return head.count(0) > 2 and not wide_or_marked(head)


@lru_cache(64)
def _from_bytes(path: Path, *_version: int) -> str:
    lines = [line for line in _evidence(path).splitlines() if not line.isascii()]
    broken = [line for line in lines if not _is_utf8(line)]
    if len(broken) <= len(lines) / 2:
        return "utf-8"  # and its broken lines are rejected one by one
    text = b"\n".join(broken).decode("cp1252", "replace")
    if len(broken) < len(lines) or GARBLED.search(text):
        raise LegatoError(
            f"{path} is not UTF-8, and does not read well as Windows-1252. Save it as UTF-8, or name its "
            "encoding with --encoding (such as cp1250, cp1251, cp874, gbk or mac-roman)."
        )
    note_once(f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong, give --encoding.")
    return "cp1252"


def _evidence(path: Path) -> bytes:
    with open_bytes(path) as file:
        while block := file.read(EVIDENCE):
            if not block.isascii():
                return block + file.readline(EVIDENCE)
    return b""


def _is_utf8(line: bytes) -> bool:
    try:
        line.decode()
    except UnicodeDecodeError:
        return False
    return True
