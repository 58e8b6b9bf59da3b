"""Packs one block: its audio goes to a shard, and what is known of its rows to a part of the index."""

import io
import json
import os
import threading
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import soundfile
import xxhash

from legato.corpus.audio import read_spans
from legato.corpus.decoders import AudioError
from legato.corpus.rows import Rejected, Row
from legato.files import atomic
from legato.store import layout
from legato.store.blocks import Block, Job
from legato.store.originals import describe

OVERRUN_SECONDS = 0.1  # manifests round their times, so a last segment may end a little past the file
WRITE_BEHIND = 2**22  # bytes
FULL_SCALE = 32_100  # resampling and lossy codecs leave a clipped peak a little below the limit

EXTRA = [("position", pa.int64()), ("digest", pa.uint64()), ("reason", pa.string()), ("detail", pa.string())]
SCHEMA = pa.schema([*layout.SCHEMA, *EXTRA])

Entry = dict[str, Any]


def part_path(folder: Path, number: int) -> Path:
    return folder / "parts" / f"{number:07}.arrow"


class Stopped(Exception):
    """The pack was interrupted; the block in hand is abandoned."""


class PartWriter:
    """The part is written last, and is the proof that its block is done."""

    def __init__(
        self, folder: Path, rate: int, storage: str, tick: Callable[[bool], None], stop: threading.Event
    ) -> None:
        self._folder, self._rate, self._storage, self._tick, self._stop = folder, rate, storage, tick, stop

    def write(self, number: int, block: Block) -> None:
        entries, offset = [], 0
        with ExitStack() as held:
            shard = None
            if self._storage != "index":
                path = held.enter_context(atomic(self._folder / layout.shard_name(number, self._storage)))
                shard = held.enter_context(path.open("wb"))
            for position, row, samples in (outcome for job in block for outcome in self._decode(job)):
                if self._stop.is_set():
                    raise Stopped
                entry = {"position": position, "file": _valid(str(row.file)), "line": row.line}
                if isinstance(row, Rejected):
                    entry |= {"reason": row.reason, "detail": _valid(row.detail)}
                else:
                    size = samples.nbytes if shard is None else shard.write(self._encoded(samples))
                    entry |= self._facts(row, samples) | {"shard": number, "offset": offset, "size": size}
                    if shard is not None and offset // WRITE_BEHIND < (offset + size) // WRITE_BEHIND:
                        _write_behind(shard)
                    offset += size
                entries.append(entry)
                self._tick(isinstance(row, Rejected))
        table = pa.Table.from_pylist(entries, SCHEMA)
        with (
            atomic(part_path(self._folder, number)) as path,
            path.open("wb") as file,
            pa.ipc.new_file(file, SCHEMA) as writer,
        ):
            writer.write_table(table)

    def _decode(self, job: Job) -> Iterator[tuple[int, Row | Rejected, np.ndarray]]:
        nothing = np.zeros(0, np.int16)
        yield from ((position, row, nothing) for position, row in job if isinstance(row, Rejected))
        if rows := [(position, row) for position, row in job if isinstance(row, Row)]:
            spans = [self._span(row) for _, row in rows]
            for number, samples in read_spans(rows[0][1].audio, self._rate, spans):
                position, row = rows[number]
                if isinstance(samples, AudioError):
                    yield position, row.rejected(samples.reason, samples.detail), nothing
                else:
                    yield position, self._fault(row, len(samples)) or row, samples

    def _span(self, row: Row) -> tuple[int, int | None]:
        start = round(row.start * self._rate)
        return start, None if row.seconds is None else start + round(row.seconds * self._rate)

    def _fault(self, row: Row, samples: int) -> Rejected | None:
        if (row.start and not samples) or samples / self._rate < (row.seconds or 0) - OVERRUN_SECONDS:
            return row.rejected("segment runs past the end of the recording")
        if (words := f"{row.id}{row.text}{row.speaker}") != _valid(words):
            return row.rejected("bad field", "the text or the name is not valid Unicode")
        return None if samples else row.rejected("audio is empty")

    def _encoded(self, samples: np.ndarray) -> memoryview:
        if self._storage == "pcm":
            return samples.astype(layout.SAMPLE, copy=False).data
        soundfile.write(file := io.BytesIO(), samples, self._rate, "PCM_16", format="FLAC")
        return file.getbuffer()

    def _facts(self, row: Row, samples: np.ndarray) -> Entry:
        name, text, speaker = (_clean(s or "") for s in (row.id, row.text, row.speaker))
        low, high, checksum = int(samples.min()), int(samples.max()), xxhash.xxh3_64_intdigest(samples.data)
        clipped = 0
        if max(high, -low) >= FULL_SCALE:
            clipped = int(np.count_nonzero(samples >= FULL_SCALE) + np.count_nonzero(samples <= -FULL_SCALE))
        return {
            "id": name,
            "text": text,
            "speaker": speaker or None,
            "samples": len(samples),
            "original": describe(row.audio, self._span(row)) if self._storage == "index" else None,
            "checksum": checksum,
            "swing": high - low,
            "clipped": clipped / len(samples),
            "stated": row.stated or 0.0,
            "extra": row.extra,
            # Paths stay out of this: a corpus that moved is the same corpus, and its runs resume.
            "digest": xxhash.xxh3_64_intdigest(json.dumps([name, text, speaker, checksum]).encode()),
        }


def _write_behind(file: IO[bytes]) -> None:
    """Start writing to the disk now, and reuse the pages that are done. Fresh ones are slow to come by."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _clean(text: str) -> str:
    """Only what cannot be seen is changed: decomposed accents, no-break spaces, and space at the ends."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def _valid(text: str) -> str:
    """JSON can spell lone surrogates, and a file's name can hold them. Arrow's strings cannot."""
    return text.encode(errors="backslashreplace").decode()
