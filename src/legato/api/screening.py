"""Finds the clips that a task cannot learn from."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from legato.batching.feed import derive_columns
from legato.batching.speed import lengths_at_speed
from legato.errors import LegatoError
from legato.progress import plural
from legato.store.overview import Problem, problem_with
from legato.store.reader import Store
from legato.task import Sizes, Task


class Screening:
    """`usable` masks the store's clips. A clip must be usable at every speed that it may draw."""

    def __init__(self, task: Task, store: Store, speeds: Sequence[float]) -> None:
        columns = derive_columns(store, task.columns())
        lengths = {name: column.lengths() for name, column in columns.items()}
        self.sizes = Sizes(lengths_at_speed(store.samples, max(speeds)), lengths)
        self.tokens = lengths.get("tokens", np.zeros(len(store), np.int64))
        self.usable = np.ones(len(store), bool)
        self.problems: list[Problem] = []
        for reason, mask in task.unusable(
            self.sizes, {name: c.values for name, c in columns.items()}
        ).items():
            self.problems += [problem_with(store[int(n)], reason) for n in np.flatnonzero(mask & self.usable)]
            self.usable &= ~mask

    def describe(self) -> str:
        reasons = Counter(problem["reason"] for problem in self.problems).most_common()
        counted = ", ".join(f"{reason} ({count:,})" for reason, count in reasons)
        return f"{len(self.problems):,} of {plural(len(self.usable), 'clip')}: {counted}"

    def require_some(self) -> None:
        if not self.usable.any():
            first = self.problems[0]
            raise LegatoError(
                f"The model cannot learn from {self.describe()}. The first is in {first['file']}, "
                f"line {first['line']}. `legato inspect SOURCE --recipe RECIPE` lists them."
            )
