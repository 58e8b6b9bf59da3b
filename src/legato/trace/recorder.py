"""Records a rank's time. Each mark ends one cause and starts the next, so no second goes unowned."""

import json
import time
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from legato.trace.events import VERSION, Cause, rank_file


class DeviceEvent(Protocol):
    """A point in a device's queue of work, such as a CUDA event."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: Any) -> float: ...


class _Mark(NamedTuple):
    cause: Cause
    time: float
    event: DeviceEvent | None


class Recorder:
    """With `device_clock`, spans also get the device's own time, which is read only once it has passed."""

    def __init__(
        self, folder: Path, rank: int, device_clock: Callable[[], DeviceEvent] | None = None, **facts: Any
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = rank_file(folder, rank).open("a", encoding="utf-8", buffering=1)
        if self._file.tell():
            self._file.write("\n")  # a killed run may have left half a line
        self._clock, self._origin = device_clock, time.perf_counter()
        self._write({"kind": "start", "version": VERSION, "rank": rank, "unix_time": time.time(), **facts})
        self._marks: list[_Mark] = []
        self._waiting: deque[tuple[dict[str, Any], list[_Mark]]] = deque()
        self.totals: dict[str, float] = defaultdict(float)  # by the device's clock, if it has one
        self.step, self.ticks = 0, 0  # the step under way, and a count that grows with any progress

    def tick(self) -> None:
        self.ticks += 1

    def since_start(self, moment: float) -> float:
        """A reading of `time.perf_counter` on the trace's own clock."""
        return round(moment - self._origin, 6)

    def enter(self, cause: Cause) -> None:
        """From now on, time belongs to `cause`."""
        if not self._marks or self._marks[-1].cause != cause:
            self._mark(cause)

    def _mark(self, cause: Cause) -> None:
        self.tick()
        self._marks.append(_Mark(cause, time.perf_counter(), self._clock() if self._clock else None))

    def end_step(self, step: int, **facts: float) -> None:
        """Close a step. The next begins at once, with the writing of this one."""
        self._mark(Cause.LOG)
        self._waiting.append(({"kind": "step", "step": step, **facts}, self._marks))
        self._marks = self._marks[-1:]
        while self._waiting and ((event := self._waiting[0][1][-1].event) is None or event.query()):
            self._write_step(*self._waiting.popleft())

    def flush(self) -> None:
        """Wait for the device, so that `totals` covers every step that has ended."""
        while self._waiting:
            record, marks = self._waiting.popleft()
            if marks[-1].event is not None:
                marks[-1].event.synchronize()
            self._write_step(record, marks)

    def close(self) -> None:
        with self._file:
            self.flush()

    def _write_step(self, record: dict[str, Any], marks: list[_Mark]) -> None:
        spans = []
        for begin, end in pairwise(marks):
            seconds = [end.time - begin.time]
            if begin.event is not None:
                seconds.append(begin.event.elapsed_time(end.event) / 1000)
            self.totals[begin.cause.value] += seconds[-1]
            spans.append([begin.cause, *(round(part, 6) for part in seconds)])
        self._write({**record, "start": self.since_start(marks[0].time), "spans": spans})

    def _write(self, event: dict[str, Any]) -> None:
        self._file.write(json.dumps(event, separators=(",", ":")) + "\n")
