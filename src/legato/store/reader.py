"""Reads a packed store."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from legato.errors import LegatoError
from legato.files import read_versioned
from legato.store import layout
from legato.store.shards import Shards


@dataclass(frozen=True)
class Clip:
    id: str
    text: str
    speaker: str | None
    seconds: float
    file: str  # where the corpus lists it
    line: int
    position: int
    store: "Store" = field(repr=False, compare=False)

    def audio(self) -> np.ndarray:
        """The samples as float32 at full scale 1."""
        return self.store.read([self.position])[0] / np.float32(32768)


def is_store(path: Path) -> bool:
    return (path / layout.HEADER).is_file()


class Store:
    """A packed corpus: a sequence of clips in corpus order. It never changes, and threads may share it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        if not is_store(self.path):
            raise LegatoError(
                f"{path} is not a store: it has no {layout.HEADER}. Make one with `legato pack`."
            )
        header = read_versioned(self.path / layout.HEADER, "store", layout.VERSION)
        try:
            self.sample_rate: int = header["sample_rate"]
            self.format: str = header["format"]
            self.fingerprint: str = header["fingerprint"]
            self._files: list[str] = header["files"]
            self._index = pa.ipc.open_file(pa.memory_map(str(self.path / layout.INDEX))).read_all()
            self._columns = {name: self._index[name] for name in layout.SCHEMA.names}
            sizes = header["shard_bytes"]
            self._shards = Shards([self.path / layout.shard_name(n) for n in range(len(sizes))], sizes)
        except (KeyError, OSError, EOFError, pa.ArrowException) as error:
            raise self._damaged(str(error)) from error
        self.samples: np.ndarray = self._columns["samples"].to_numpy()
        self._shard: np.ndarray = self._columns["shard"].to_numpy()
        self._offset: np.ndarray = self._columns["offset"].to_numpy()

    def _damaged(self, detail: str) -> LegatoError:
        return LegatoError(
            f"The store {self.path} is damaged ({detail}). Remove it and pack the corpus again."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path,)

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, position: int) -> Clip:
        position = range(len(self))[position]
        return self._clips(position, 1)[0]

    def __iter__(self) -> Iterator[Clip]:
        for chunk in self.chunks():
            yield from chunk

    def chunks(self, size: int = 1024) -> Iterator[list[Clip]]:
        for start in range(0, len(self), size):
            yield self._clips(start, size)

    def _clips(self, start: int, count: int) -> list[Clip]:
        return [
            Clip(
                id=row["id"],
                text=row["text"],
                speaker=row["speaker"],
                seconds=row["samples"] / self.sample_rate,
                file=self._files[row["file"]],
                line=row["line"],
                position=position,
                store=self,
            )
            for position, row in enumerate(self._index.slice(start, count).to_pylist(), start)
        ]

    @cached_property
    def seconds(self) -> np.ndarray:
        return self.samples / self.sample_rate

    def strings(self, name: str, clips: Sequence[int]) -> list[str]:
        """The "id", "text" or "speaker" of some clips."""
        column = self._columns[name]
        return [column[clip].as_py() for clip in clips]

    def texts(self) -> Iterator[str]:
        for chunk in self._columns["text"].chunks:
            yield from chunk.to_pylist()

    def rejected(self) -> list[dict[str, Any]]:
        """The `file`, `line`, `reason` and `detail` of every line that packing could not use."""
        try:
            with (self.path / layout.REJECTED).open("rb") as file:
                return [json.loads(line) for line in file]
        except (OSError, ValueError) as error:
            raise self._damaged(str(error)) from error

    def read(self, clips: Sequence[int]) -> list[np.ndarray]:
        """The int16 samples of some clips, which must not be written to."""
        places = (column[clips].tolist() for column in (self._shard, self._offset, self.samples))
        try:
            return self._shards.read(list(zip(*places, strict=True)))
        except EOFError as error:
            raise self._damaged(str(error)) from error
        except OSError as error:
            raise LegatoError(f"Cannot read the store {self.path}: {error.strerror}.") from error
