"""What a user's own code sees of a run: callbacks on every rank, and loggers on the leader."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Run(Protocol):
    task: Any
    folder: Path
    rank: int
    ranks: int
    step: int  # updates so far, over all the starts of the run
    steps: int  # at which it will end
    steps_per_epoch: int

    def stop(self) -> None:
        """End the run with a checkpoint. One rank may ask; all stop at the same step, a few later."""

    def gather(self, value: T) -> list[T]:
        """Every rank's value. All ranks must call it at the same point."""

    def share_weights(self) -> None:
        """Give all ranks the first one's weights. All must call it at the same point."""


class Callback:
    """Runs on every rank. If one raises, the run saves and stops, and the error is then raised again."""

    def on_start(self, run: Run) -> None:
        """After a resumed run's weights are loaded."""

    def on_step(self, run: Run) -> None:
        """After an update is queued. Reading a value from a GPU here makes the host wait for it."""

    def on_validation(self, run: Run, measures: Mapping[str, float]) -> None:
        """All ranks get the same measures."""

    def on_end(self, run: Run) -> None:
        """After the last checkpoint is on disk."""


class Logger:
    """Hands a run's numbers to an experiment tracker, on the first rank alone."""

    def start(self, recipe: Mapping[str, Any], step: int) -> None:
        """`step` is above 0 if the run resumes."""

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """The numbers of a row of metrics.jsonl."""

    def close(self) -> None:
        pass
