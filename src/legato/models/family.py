"""What every shipped family has, whether it hears or speaks."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from legato.settings import Settings
from legato.task import Task


class ModelSettings(Settings, ABC):
    family: str

    @property
    @abstractmethod
    def sample_rate(self) -> int: ...


class ShippedTask(Task, ABC):
    @abstractmethod
    def save_parts(self, folder: Path) -> None:
        """Whatever a model folder needs beside the recipe and the weights."""


def count_per_clip(marks: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many of the marks on a column's values, which lie end to end, fall in each clip."""
    owners = np.searchsorted(np.cumsum(lengths), np.flatnonzero(marks), side="right")
    return np.bincount(owners, minlength=len(lengths))
