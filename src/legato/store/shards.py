"""Reads samples from a store's flat audio files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from legato.machine import granted_memory
from legato.store import layout

MAPPED_SHARE = 0.25  # of the memory; a store within it will stay in the page cache
PAGE_SAMPLES = 2048

Span = tuple[int, int, int]  # shard, first sample, samples


class Shards:
    """A small store is mapped, which saves a copy. A large one is read, which keeps page tables small."""

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int]) -> None:
        self._paths, self._sizes = paths, sizes
        self._check(range(len(paths)))
        self._maps: list[np.ndarray] | None = None
        if sum(sizes) < MAPPED_SHARE * granted_memory():
            self._maps = [np.asarray(np.memmap(path, layout.SAMPLE, "r")) for path in paths]

    def read(self, spans: Sequence[Span]) -> list[np.ndarray]:
        """The int16 samples of each span, in memory. Raises EOFError if a file has changed its size."""
        self._check({span[0] for span in spans})  # touching a map beyond its file's end kills the process
        return [self._read(*span) for span in spans]

    def _read(self, shard: int, first: int, count: int) -> np.ndarray:
        if self._maps is None:
            return np.fromfile(self._paths[shard], layout.SAMPLE, count, offset=first * layout.SAMPLE_BYTES)
        samples = self._maps[shard][first : first + count]
        samples[::PAGE_SAMPLES].copy()  # so that this thread waits for the disk, and not the next
        return samples

    def _check(self, shards: Iterable[int]) -> None:
        for shard in shards:
            if self._paths[shard].stat().st_size != self._sizes[shard]:
                raise EOFError(f"{self._paths[shard].name} has the wrong size")
