"""Scores a task on held-out clips. The ranks share the work, and no clip counts twice."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import nan

import numpy as np
import torch

from legato.batching.feed import Feed, derive_columns, trimmed
from legato.batching.pieces import map_within_memory
from legato.batching.plan import Plan
from legato.batching.split import Fits
from legato.distributed.world import World
from legato.store.reader import Store
from legato.task import Batch, Exhibit, Score, Task
from legato.training.gallery import Shown
from legato.training.health import evaluating

SECONDS_PER_RANK = {"cpu": 60.0, "cuda": 600.0}
SAMPLES = 4


@dataclass(frozen=True)
class Result:
    measures: dict[str, float]
    samples: list[dict[str, str]]  # of the same few clips every time, so that they can be compared
    shown: Shown = field(default_factory=list)


class Scorer:
    def __init__(
        self,
        task: Task,
        store: Store,
        world: World,
        fits: Fits,
        score: Callable[[Batch], Score] | None = None,
    ) -> None:
        self._task, self._world, self._score = task, world, score or task.score
        tokens = derive_columns(store, task.columns()).get("tokens")
        seconds = SECONDS_PER_RANK[world.device.type] * world.ranks
        sizes = trimmed(store, task.columns()).seconds, tokens.lengths() if tokens else None
        plan = Plan(*sizes, seconds)
        self._feed = Feed(
            store,
            plan,
            rank=world.rank,
            ranks=world.ranks,
            device=world.device,
            columns=task.columns(),
            time=task.time,
            fits=fits,
        )
        few = np.linspace(0, len(store) - 1, SAMPLES).astype(int)
        self._shown, plan = (
            store.strings("id", few.tolist()),
            Plan(*sizes, 1e12, use=np.isin(np.arange(len(store)), few)),
        )
        self._few = Feed(store, plan, ranks=1, device=world.device, columns=task.columns(), fits=fits)
        self.steps = len(self._feed.steps)

    def __call__(self, progress: Callable[[int], None], rescue: Callable[[], None] = lambda: None) -> Result:
        """`progress` gets the number of `steps` that are done. If any rank fails, all call `rescue`."""
        scores: list[Score] = []
        with self._world.on_any_failure(rescue), evaluating(self._task), torch.no_grad():
            for update in self._feed.updates():
                scores = [self._merge([*scores, *map_within_memory(self._score, update)])]
                progress(update.step + 1)
        total = self._merge(self._world.gather(scores[0]))
        measures = {name: part / count if count else nan for name, (part, count) in total.measures.items()}
        if "loss" not in measures and (terms := self._task.counts(update.sizes)).keys() <= measures.keys():
            measures["loss"] = sum(measures[term] for term in terms)
        return Result(measures, total.samples)

    def exhibits(self, rescue: Callable[[], None]) -> Shown:
        """Of the same few clips. Only the leader needs them, and every rank must call this."""
        found: dict[int, tuple[str, Mapping[str, Exhibit]]] = {}

        def keep(batch: Batch) -> None:
            pairs = zip(batch.texts, self._task.exhibits(batch), strict=False)
            found.update(zip(batch.clips.tolist(), pairs, strict=False))

        with self._world.on_any_failure(rescue), evaluating(self._task), torch.no_grad():
            if self._world.leads and type(self._task).exhibits is not Task.exhibits:
                for update in self._few.updates():
                    map_within_memory(keep, update)
        return [found[clip] for clip in sorted(found)]

    def _merge(self, scores: Iterable[Score]) -> Score:
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        samples: dict[str, dict[str, str]] = {}
        for score in scores:
            for name, pair in score.measures.items():
                sums[name] += [float(number) for number in pair]
            samples |= {sample["id"]: sample for sample in score.samples}
        measures = {name: (float(part), float(count)) for name, (part, count) in sums.items()}
        return Score(measures, [samples[name] for name in dict.fromkeys(self._shown) if name in samples])


def describe(measures: Mapping[str, float | None], leads: str = "wer") -> str:
    known = {name: nan if value is None else value for name, value in measures.items()}
    rates = [
        f"{name.upper()} {known[name]:.2%}" for name in dict.fromkeys([leads, "wer", "cer"]) if name in known
    ]
    others = [f"{name} {value:.4g}" for name, value in known.items() if name not in ("wer", "cer")]
    return ", ".join(rates + others)
