"""A finding, and the what-if model that turns seconds saved into a speed-up."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from legato.doctor.culprits import Place
from legato.doctor.traces import Run

WORTH_FIXING = 1.2  # the least speed-up; below it lie the ordinary costs of healthy runs
WRONG = "hang", "unsynced", "duplicate-data"  # these spoil the training, and come first


@dataclass(frozen=True)
class Finding:
    kind: str
    evidence: str
    fix: str
    rank: int | None = None
    speedup: float | None = None
    culprit: dict[str, Any] = field(default_factory=dict)
    saved: float | None = None  # seconds of one rank's steady state, until the ranks' findings are merged
    routine: bool = False  # in every step and outside any DataLoader: on one rank alone, that is a straggler
    before: str = ""  # a kind that this finding precedes, being the easier cure for the same loss
    title: str = ""  # in place of its kind's, where the evidence shows less than that would claim

    def as_json(self) -> dict[str, Any]:
        speedup = None if self.speedup is None else round(self.speedup, 2)
        known = {"kind": self.kind, "rank": self.rank, "speedup": speedup}
        known |= {"title": self.title} if self.title else {}
        return known | {"evidence": self.evidence, "fix": self.fix, "culprit": self.culprit or None}


def at(places: list[Place]) -> dict[str, Any]:
    return places[0].as_json() if places else {}


def speedup(run: Run, saved: dict[int, float]) -> float:
    """Ranks move together, so a saving counts only until another rank is the slowest."""
    own = {rank.number: rank.seconds - rank.time["exchange"] for rank in run.timed}
    gained = max(own.values()) - max(seconds - saved.get(number, 0) for number, seconds in own.items())
    whole = max(rank.seconds for rank in run.timed)
    return whole / max(whole - gained, whole / 100)


def merged(run: Run, findings: Iterable[Finding]) -> list[Finding]:
    """One finding of each kind for all ranks, if it is worth fixing. It names a rank if it is that rank's."""
    groups: dict[tuple[str, bool], dict[int, Finding]] = defaultdict(dict)
    for finding in findings:
        assert finding.rank is not None
        groups[finding.kind, finding.routine][finding.rank] = finding
    results = []
    for group in groups.values():
        saved = {number: finding.saved or 0.0 for number, finding in group.items()}
        worst = group[max(saved, key=saved.__getitem__)]
        affected = sum(seconds >= max(saved.values()) / 3 for seconds in saved.values())
        rank = worst.rank if affected < len(run.timed) else None
        if worst.saved is None:
            results.append(replace(worst, rank=rank))
        elif (gain := speedup(run, saved)) >= WORTH_FIXING:
            results.append(replace(worst, rank=rank, speedup=gain))
    return results


def duration(seconds: float) -> str:
    for limit, unit, scale in (1e-3, "µs", 1e-6), (1, "ms", 1e-3), (120, "s", 1), (7200, "min", 60):
        if seconds < 0.9995 * limit:
            return f"{seconds / scale:.{2 if seconds < 10 * scale else 3}g} {unit}"
    return f"{seconds / 3600:,.0f} h"


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
