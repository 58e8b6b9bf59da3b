"""The trace format: one file per rank, one JSON object per line. docs/formats.md describes it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

VERSION = 1


class Cause(str, Enum):
    """What a span of time was spent on."""

    DATA = "data"  # waiting for the next update's clips
    FORWARD = "forward"  # features and augmentation included
    BACKWARD = "backward"
    EXCHANGE = "exchange"  # the part of the gradient exchange that backward did not hide
    OPTIMIZER = "optimizer"
    LOG = "log"
    VALIDATE = "validate"
    CHECKPOINT = "checkpoint"
    OTHER = "other"  # in a foreign script, whatever lies between the rest

    def __str__(self) -> str:
        return self.value


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.jsonl"


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    """Every whole event. A line is torn if the run is writing it, or was killed while it did."""
    with path.open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                continue
