"""Writes the files of a store."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from legato.corpus.rows import Rejected, Row
from legato.store import layout

SHARD_BYTES = 2**30


@dataclass(frozen=True, slots=True)
class Placed:
    """A row whose audio has been written."""

    row: Row
    samples: int
    shard: int
    offset: int
    checksum: int


class StoreWriter(ExitStack):
    """Takes audio in any order (`place`), and then the index in corpus order (`record`)."""

    def __init__(self, folder: Path, sample_rate: int) -> None:
        super().__init__()
        folder.mkdir()
        self._folder, self._sample_rate = folder, sample_rate
        index_file = self.enter_context((folder / layout.INDEX).open("wb"))
        self._index = self.enter_context(pa.ipc.new_file(index_file, layout.SCHEMA))
        self._rejected = self.enter_context((folder / layout.REJECTED).open("w", encoding="utf-8"))
        self._shard: BinaryIO | None = None
        self._shard_bytes: list[int] = []
        self._files: dict[Path, int] = {}
        self._digest = hashlib.sha256(str(sample_rate).encode())
        self.clips = 0
        self.first_rejected: Rejected | None = None

    def place(self, row: Row, samples: np.ndarray) -> Placed:
        if self._shard is None or self._shard_bytes[-1] >= SHARD_BYTES:
            if self._shard is not None:
                self._shard.close()
            path = self._folder / layout.shard_name(len(self._shard_bytes))
            self._shard = self.enter_context(path.open("wb"))
            self._shard_bytes.append(0)
        content = samples.astype(layout.SAMPLE, copy=False).data
        offset = self._shard_bytes[-1] // layout.SAMPLE_BYTES
        self._shard_bytes[-1] += self._shard.write(content)
        return Placed(row, len(samples), len(self._shard_bytes) - 1, offset, zlib.crc32(content))

    def record(self, outcomes: Sequence[Placed | Rejected]) -> None:
        entries = []
        for outcome in outcomes:
            if isinstance(outcome, Rejected):
                self.first_rejected = self.first_rejected or outcome
                self._rejected.write(json.dumps(asdict(outcome), default=str) + "\n")
            else:
                entries.append(self._entry(outcome))
        self._index.write_batch(pa.RecordBatch.from_pylist(entries, layout.SCHEMA))
        self.clips += len(entries)

    def _entry(self, placed: Placed) -> dict[str, object]:
        row = placed.row
        # Paths stay out of the fingerprint: a corpus that moved is the same corpus, and its runs resume.
        self._digest.update(
            json.dumps([row.id, row.text, row.speaker, placed.samples, placed.checksum]).encode()
        )
        return {
            "id": row.id,
            "text": row.text,
            "speaker": row.speaker,
            "samples": placed.samples,
            "shard": placed.shard,
            "offset": placed.offset,
            "file": self._files.setdefault(row.file, len(self._files)),
            "line": row.line,
        }

    def finish(self, corpus_format: str, origin: str) -> None:
        header = {
            "kind": "store",
            "version": layout.VERSION,
            "encoding": "pcm16",
            "sample_rate": self._sample_rate,
            "format": corpus_format,
            "fingerprint": self._digest.hexdigest()[:16],
            "origin": origin,
            "shard_bytes": self._shard_bytes,
            "files": [str(file) for file in self._files],
        }
        (self._folder / layout.HEADER).write_text(json.dumps(header, indent=2) + "\n")
