"""Brings a plan's batches to the device before they are needed. The host only copies bytes."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from legato.batching.plan import MicroBatch, Plan
from legato.batching.speed import change_speed, lengths_at_speed
from legato.batching.split import Fits, Time
from legato.errors import LegatoError
from legato.store.derived import Ragged, derive
from legato.store.reader import Store
from legato.task import Batch, Column, Padded, Sizes

SCALE = 1 / 32768


@dataclass(frozen=True)
class Update:
    """One rank's part of an update."""

    step: int
    sizes: Sizes  # of the whole update, over all ranks
    audio: float  # this rank's real seconds
    padded: float  # and the same with padding
    finishers: Sequence[Callable[[], Batch]]

    def __len__(self) -> int:
        """This rank's micro-batches: none, if the update has fewer clips than there are ranks."""
        return len(self.finishers)

    def __iter__(self) -> Iterator[Batch]:
        """Each becomes float audio only when its turn comes, which saves memory."""
        return (finish() for finish in self.finishers)


@dataclass(frozen=True)
class _Staged:
    """A micro-batch whose tensors are on the device or on their way."""

    planned: MicroBatch
    ids: list[str]
    texts: list[str]
    pcm: Tensor | list[np.ndarray]  # on the CPU padding waits, to share one pass with the conversion
    numbers: Tensor  # rows: keys, audio lengths, then each column's lengths; one copy instead of many
    host_numbers: Tensor
    columns: list[Tensor]
    arrived: torch.cuda.Event | None


def derive_columns(store: Store, columns: Mapping[str, Column]) -> dict[str, Ragged]:
    return {name: derive(store, name, column.settings, column.compute) for name, column in columns.items()}


class Feed:
    """An iterable of one rank's batches over `steps`, by default the first epoch.

    `time` and `fits` go to `Plan.split`. A thread reads `ahead` updates in advance; there are no worker
    processes, and a feed has no state beyond `steps`, so resuming is a matter of starting later.
    """

    def __init__(
        self,
        store: Store,
        plan: Plan,
        *,
        steps: range | None = None,
        rank: int = 0,
        ranks: int = 1,
        device: torch.device | str = "cpu",
        columns: Mapping[str, Column] | None = None,
        time: Time | None = None,
        fits: Fits | None = None,
        ahead: int = 2,
    ) -> None:
        if len(plan.seconds) != len(store):
            raise LegatoError(f"The plan has {len(plan.seconds):,} clips and the store has {len(store):,}.")
        if not 0 <= rank < ranks:
            raise LegatoError(f"There is no rank {rank} among {ranks}; ranks count from 0.")
        self.store, self.plan = store, plan
        self.steps = plan.epoch(0) if steps is None else steps
        self._rank, self._ranks, self._time, self._fits = rank, ranks, time, fits
        self._ahead = max(1, ahead)
        self._columns = derive_columns(store, columns or {})
        self._device = torch.device(device)
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        if self._stream is not None:
            self._device = self._stream.device  # with its index: the reading thread has its own default

    def __iter__(self) -> Iterator[Batch]:
        for update in self.updates():
            yield from update

    def updates(self) -> Iterator[Update]:
        """The same batches grouped by step, with an update even where this rank has no clips."""
        steps = iter(self.steps)
        reader = ThreadPoolExecutor(1, thread_name_prefix="legato-feed")
        pending: deque[Future[Update]] = deque()
        try:
            pending.extend(reader.submit(self._read, step) for step in islice(steps, self._ahead))
            while pending:
                update = pending.popleft().result()
                pending.extend(reader.submit(self._read, step) for step in islice(steps, 1))
                yield update
        finally:
            reader.shutdown(cancel_futures=True)

    def _read(self, step: int) -> Update:
        shares = self.plan.split(step, self._ranks, self._time, self._fits)
        everyone = [planned for share in shares for planned in share]
        clips = np.concatenate([planned.clips for planned in everyone])
        speeds = np.concatenate([planned.speeds for planned in everyone])
        mine = shares[self._rank]
        audio = sum(float((self.plan.seconds[planned.clips] / planned.speeds).sum()) for planned in mine)
        padded = sum(len(planned.clips) * planned.seconds for planned in mine)
        finishers = [partial(self._finish, step, self._stage(planned)) for planned in mine]
        return Update(step, self._sizes(clips, speeds), round(audio, 3), round(padded, 3), finishers)

    def _sizes(self, clips: np.ndarray, speeds: np.ndarray) -> Sizes:
        columns = {name: column.lengths(clips) for name, column in self._columns.items()}
        return Sizes(lengths_at_speed(self.store.samples[clips], speeds), columns)

    def _stage(self, planned: MicroBatch) -> _Staged:
        clips, sizes = planned.clips.tolist(), self._sizes(planned.clips, planned.speeds)
        ids, texts = self.store.strings("id", clips), self.store.strings("text", clips)
        samples = self.store.read(clips)
        numbers = torch.from_numpy(np.stack([planned.keys, sizes.samples, *sizes.columns.values()]))
        columns = [_pad([column[clip] for clip in clips]) for column in self._columns.values()]
        if self._device.type == "cpu":
            return _Staged(planned, ids, texts, samples, numbers, numbers, columns, None)
        moved, arrived = self._send([_pad(samples, pinned=self._stream is not None), numbers, *columns])
        return _Staged(planned, ids, texts, moved[0], moved[1], numbers, moved[2:], arrived)

    def _send(self, tensors: list[Tensor]) -> tuple[list[Tensor], torch.cuda.Event | None]:
        if self._stream is None:
            return [tensor.to(self._device) for tensor in tensors], None
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            moved = [tensor.pin_memory().to(self._device, non_blocking=True) for tensor in tensors]
            return moved, self._stream.record_event()

    def _finish(self, step: int, staged: _Staged) -> Batch:
        """The part that runs on the consumer's stream."""
        if staged.arrived is not None and isinstance(staged.pcm, Tensor):
            consumer = torch.cuda.current_stream(self._device)
            consumer.wait_event(staged.arrived)
            for tensor in staged.pcm, staged.numbers, *staged.columns:
                tensor.record_stream(consumer)  # or the next copy could reuse its memory too soon
        (keys, lengths, *counts), (_, host_lengths, *host_counts) = staged.numbers, staged.host_numbers
        audio = _to_float(staged.pcm)
        if (staged.planned.speeds != 1).any():
            audio = change_speed(audio, staged.planned.speeds, lengths, int(host_lengths.max()))
        columns = dict(zip(self._columns, map(Padded, staged.columns, counts, host_counts), strict=True))
        clips = staged.planned.clips
        return Batch(step, clips, staged.ids, staged.texts, audio, lengths, host_lengths, keys, columns)


def _pad(arrays: list[np.ndarray], pinned: bool = False) -> Tensor:
    shape = len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]
    padded = torch.empty(shape, dtype=torch.from_numpy(arrays[0][:0].copy()).dtype, pin_memory=pinned)
    for row, array in zip(padded.numpy(), arrays, strict=True):
        row[: len(array)], row[len(array) :] = array, 0
    return padded


def _to_float(pcm: Tensor | list[np.ndarray]) -> Tensor:
    if isinstance(pcm, Tensor):
        return pcm * SCALE
    audio = torch.empty(len(pcm), max(map(len, pcm)), dtype=torch.float32)
    for row, samples in zip(audio.numpy(), pcm, strict=True):
        row[len(samples) :] = 0
        real = row[: len(samples)]
        real[:] = samples
        real *= np.float32(SCALE)  # clip by clip, while it is in the processor's cache
    return audio
