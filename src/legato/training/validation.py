"""Scores each validation corpus by itself."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from legato.batching.split import Fits
from legato.distributed.world import World
from legato.errors import LegatoError
from legato.store.reader import Store
from legato.task import Task
from legato.training.failure import Halt
from legato.training.scoring import Result, Scorer

T = TypeVar("T")


class Validation:
    """The first corpus picks the best model. If there are several, each has measures named NAME/wer too."""

    def __init__(self, task: Task, corpora: Mapping[str, Store], world: World, fits: Fits) -> None:
        self._task = task
        self._scorers = {name: Scorer(task, store, world, fits) for name, store in corpora.items()}

    def __call__(self, tick: Callable[[], None]) -> Result:
        """If one rank raises, the others raise Halt."""
        results = {name: scorer(lambda _: tick(), _halt) for name, scorer in self._scorers.items()}
        first = next(iter(results))
        measures = dict(results[first].measures)
        if self._task.goal not in measures:
            raise LegatoError(f"The task's goal is {self._task.goal!r}, but it scores only {list(measures)}.")
        if len(results) > 1:
            for name, result in results.items():
                measures |= {f"{name}/{measure}": value for measure, value in result.measures.items()}
        return replace(results[first], measures=measures, shown=self._scorers[first].exhibits(_halt))


def _halt() -> None:
    raise Halt


def by_corpus(measures: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """The measures of each named corpus. Those without a name come first, under an empty one."""
    grouped: dict[str, dict[str, T]] = {"": {}}
    for key, value in measures.items():
        corpus, _, measure = key.rpartition("/")
        grouped.setdefault(corpus, {})[measure] = value
    return grouped
