"""From stack samples to the one line that a user should look at."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath
from typing import Any, NamedTuple

from legato.doctor.traces import Event, Rank, fact, total

MAJORITY = 0.5


class Place(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        _, installed, inside = self.file.rpartition("-packages/")
        return f"{self.function} ({inside if installed else PurePath(self.file).name}:{self.line})"

    @property
    def installed(self) -> bool:
        return "-packages/" in self.file

    def as_json(self) -> dict[str, Any]:
        return self._asdict()


@dataclass(frozen=True)
class Samples:
    """Seconds by site."""

    rank: Rank
    weights: Mapping[str, float]

    @staticmethod
    def of(rank: Rank, *causes: str, steps: Iterable[Event] | None = None) -> "Samples":
        totals = rank.totals if steps is None else total(steps)
        return Samples(rank, total(fact(totals, "sites", cause) or {} for cause in causes))

    @property
    def seconds(self) -> float:
        return sum(self.weights.values())

    def where(self, keep: Callable[[Event], bool]) -> "Samples":
        unknown: Event = {"frames": [], "tags": []}
        sites = self.rank.sites
        return Samples(
            self.rank, {name: s for name, s in self.weights.items() if keep(sites.get(name, unknown))}
        )

    def tagged(self, *tags: str) -> "Samples":
        return self.where(lambda site: not set(tags).isdisjoint(site["tags"]))

    def without(self, *tags: str) -> "Samples":
        return self.where(lambda site: set(tags).isdisjoint(site["tags"]))

    def share_of(self, whole: "Samples") -> float:
        return self.seconds / whole.seconds if whole.seconds else 0.0

    def culprits(self, trim: Callable[[list[Place]], list[Place]] = list) -> list[Place]:
        """The innermost function that holds most of the time, at its costliest line.

        If that is a library's, the user's own innermost one comes first.
        """
        lines: dict[tuple[str, str], dict[Place, float]] = defaultdict(lambda: defaultdict(float))
        depths: dict[tuple[str, str], float] = defaultdict(float)
        for name, seconds in self.weights.items():
            frames = [Place(*frame) for frame in self.rank.sites.get(name, {}).get("frames", [])]
            named = [
                place
                for place in trim(frames)
                if place.function == "<module>" or not place.function.startswith("<")
            ]
            inner = {
                (place.file, place.function): (depth, place)
                for depth, place in reversed(list(enumerate(named)))
            }
            for function, (depth, place) in inner.items():
                lines[function][place] += seconds
                depths[function] += depth * seconds
        held = {function: sum(costs.values()) for function, costs in lines.items()}
        most = [function for function in held if held[function] >= MAJORITY * max(held.values()) > 0]
        most.sort(key=lambda function: depths[function] / held[function])
        places = [max(lines[function], key=lines[function].__getitem__) for function in most]
        own = next((place for place in places if not place.installed and place.function != "<module>"), None)
        return list(dict.fromkeys([own or places[0], places[0]])) if places else []

    def callers(self) -> list[Place]:
        """The same, outside any model."""
        return self.culprits(
            lambda frames: [*takewhile(lambda f: f.function != "forward", frames[::-1])][::-1]
        )


def mostly_in(places: list[Place]) -> str:
    """A clause for the end of a sentence."""
    return ", mostly in " + ", which calls ".join(map(str, places)) if places else ""
