"""A pass over a corpus that decodes nothing: enough to tell whether it changed, and how large it is."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from legato.corpus.decoders import header_seconds
from legato.corpus.detect import detect
from legato.corpus.rows import Row, Rows
from legato.corpus.source import Corpus
from legato.corpus.vocabulary import vocabulary_of
from legato.store import layout

SAMPLE = 100  # rows, at least, from which the corpus's length is estimated


class Survey:
    """`origin` changes with any row, the size or time of any audio file, the sample rate and the storage."""

    def __init__(self, corpora: Sequence[Corpus], sample_rate: int, storage: str = "pcm") -> None:
        self.name = ", ".join(map(str, corpora))
        self.sample_rate, self.storage = sample_rate, storage
        self._parts = [part for corpus in corpora for part in detect(corpus)]
        self.sources = list(dict.fromkeys(str(part.path) for part in self._parts))
        self.format = "+".join(dict.fromkeys(part.format.NAME for part in self._parts))
        self.vocabulary = vocabulary_of(self._parts)
        self.count = 0
        self.fileless: Row | None = None  # a row whose audio is in no file that could be read again
        self._sample: list[Row | None] = []
        self._stride = 1
        self.origin = self._skim()

    def rows(self, skim: bool = False) -> Rows:
        for part in self._parts:
            yield from part.rows(skim)

    def _skim(self) -> str:
        vocabulary = self.vocabulary and self.vocabulary.fingerprint
        digest = hashlib.sha256(f"{layout.VERSION} {self.sample_rate} {self.storage} {vocabulary}".encode())
        for row in self.rows(skim=True):
            if isinstance(row, Row):
                digest.update(ascii((row, _stamp(row.audio.path))).encode())
                if row.audio.content is not None or row.audio.command:
                    self.fileless = row
            else:
                digest.update(ascii(row).encode())
            self._note(row if isinstance(row, Row) else None)
        return digest.hexdigest()[:16]

    def _note(self, row: Row | None) -> None:
        """Keep rows at an even stride, which doubles as the corpus turns out to be longer."""
        if self.count % self._stride == 0:
            self._sample.append(row)
            if len(self._sample) == 2 * SAMPLE:
                self._sample, self._stride = self._sample[::2], 2 * self._stride
        self.count += 1

    def estimated_seconds(self) -> float:
        seconds = 0.0
        for row in filter(None, self._sample):
            whole = header_seconds(row.audio) or 0.0
            seconds += max(0.0, min(whole - row.start, row.seconds or whole))
        return seconds * self.count / max(1, len(self._sample))


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns
