"""Tells a corpus's format from its content."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from legato.corpus import librispeech, nemo
from legato.corpus.rows import Rejected, Row
from legato.errors import LegatoError


class Format(Protocol):
    """What the module of each format provides."""

    NAME: str
    DESCRIPTION: str

    def matches(self, path: Path) -> bool: ...

    def read(self, path: Path) -> Iterator[Row | Rejected]: ...


FORMATS: list[Format] = [nemo, librispeech]


def detect(path: Path) -> Format:
    try:
        if not path.exists():
            raise LegatoError(f"{path} does not exist. Check the path.")
        for candidate in FORMATS:
            if candidate.matches(path):
                return candidate
        raise LegatoError(_why_not(path))
    except OSError as error:
        raise LegatoError(f"Cannot read {path}: {error.strerror}.") from error


def _why_not(path: Path) -> str:
    if path.is_dir():
        if manifests := [file.name for file in sorted(path.glob("*.json*")) if nemo.matches(file)]:
            return f"{path} is a folder of manifests. Name one of them: {', '.join(manifests)}."
        empty = not any(path.iterdir())
    else:
        empty = path.stat().st_size < 2**10 and not path.read_bytes().strip()
    known = " or ".join(candidate.DESCRIPTION for candidate in FORMATS)
    return f"{path} is {'empty' if empty else 'not a corpus that Legato reads'}. Give a store, {known}."
