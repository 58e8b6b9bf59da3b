"""A pass over a corpus that decodes nothing: enough to tell whether it changed, and how large it is."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from legato.corpus.detect import detect
from legato.corpus.rows import Rejected, Row
from legato.store import layout


class Survey:
    """`origin` changes with any row, the size or time of any audio file, and the sample rate."""

    def __init__(self, sources: Sequence[Path], sample_rate: int) -> None:
        self.name = ", ".join(str(source) for source in sources)
        self.sample_rate = sample_rate
        self._readers = [(detect(source), source.resolve()) for source in sources]
        self.format = "+".join(dict.fromkeys(reader.NAME for reader, _ in self._readers))
        self.count = 0
        digest = hashlib.sha256(f"{layout.VERSION} {sample_rate}".encode())
        for row in self.rows():
            self.count += 1
            digest.update(ascii((row, _stamp(row.audio) if isinstance(row, Row) else None)).encode())
        self.origin = digest.hexdigest()[:16]

    def rows(self) -> Iterator[Row | Rejected]:
        for reader, source in self._readers:
            yield from reader.read(source)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns
