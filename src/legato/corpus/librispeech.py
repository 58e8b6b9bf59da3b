"""LibriSpeech folders: `<speaker>-<chapter>.trans.txt` files at any depth, with `<id>.flac` beside them."""

import os
from collections.abc import Iterator
from pathlib import Path

from legato.corpus.rows import Rejected, Row, numbered_lines

NAME = "librispeech"
DESCRIPTION = "a LibriSpeech folder (*.trans.txt files beside FLAC files)"
SUFFIX = ".trans.txt"


def matches(path: Path) -> bool:
    return any(_transcripts(path))


def read(path: Path) -> Iterator[Row | Rejected]:
    for transcript in _transcripts(path):
        for entry in numbered_lines(transcript):
            yield entry if isinstance(entry, Rejected) else _row(transcript, *entry)


def _row(transcript: Path, number: int, line: str) -> Row:
    name, *text = line.split(maxsplit=1)
    return Row(
        transcript, number, name, transcript.parent / f"{name}.flac", "".join(text), name.split("-")[0]
    )


def _transcripts(path: Path) -> Iterator[Path]:
    if path.is_file() and path.name.endswith(SUFFIX):
        yield path
    # Splits are often gathered by symbolic links; each real folder is read once.
    seen = set()
    for folder, children, names in os.walk(path, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            children.clear()
            continue
        seen.add(real)
        children.sort()
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(SUFFIX) and name[0] != ".")
