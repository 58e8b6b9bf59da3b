"""A run that has stopped moving: where each rank stands, and which one the others wait for."""

from collections.abc import Iterator
from typing import Any

from legato.doctor.culprits import Place
from legato.doctor.findings.finding import Finding, at, duration
from legato.doctor.traces import Event, Rank, Run, spent

STEPS = 10  # usual ones, for a pause to be a hang
SHOWN = 4


def stall_of(rank: Rank) -> Event | None:
    return rank.last if rank.last.get("kind") == "stall" else None


def stalled_seconds(run: Run) -> float:
    """For how long nothing has moved, if that is more than a slow step can explain."""
    ended_well = any(machine.latest("end").get("status") == 0 for machine in run.machines)
    stalls = [stall for rank in run.ranks if (stall := stall_of(rank))]
    started = any(rank.steps for rank in run.ranks) or any(
        stall["cause"] in ("exchange", "data") for stall in stalls
    )
    if ended_well or not stalls or not started or any(_moves(run, rank, stalls) for rank in run.ranks):
        return 0.0
    steps = sorted(spent(step) / step.get("count", 1) for rank in run.ranks for step in rank.steps)
    longest = max(stall["seconds"] for stall in stalls)
    return float(longest) if not steps or longest > STEPS * steps[len(steps) // 2] else 0.0


def _moves(run: Run, rank: Rank, stalls: list[Event]) -> bool:
    """A rank with no stall on record still works, if its probe says so, or else is frozen or gone."""
    return stall_of(rank) is None and (
        rank.last.get("kind") == "moving" or rank.done > max(stall["step"] for stall in stalls)
    )


def find(run: Run) -> Iterator[Finding]:
    if not (seconds := stalled_seconds(run)):
        return

    def suspicion(rank: Rank) -> tuple[Any, ...]:
        stall = stall_of(rank)
        return stall is not None and stall["cause"] == "exchange", stall is not None, rank.done

    ranks = sorted(run.ranks, key=suspicion)
    alike = len(ranks) > 1 and suspicion(ranks[0]) == suspicion(ranks[-1])
    evidence = f"Nothing has moved for {duration(seconds)} or more. " + " ".join(
        map(_describe, ranks[:SHOWN])
    )
    stall = stall_of(ranks[0])
    if stall is not None and stall["cause"] == "data":
        fix = (
            "A loader's worker is stuck. Run with num_workers=0 to see where, and look for a lock or a "
            "read without a timeout."
        )
    elif len(ranks) > 1:
        fix = (
            "Every rank must make the same collective calls: give all the same number of batches, and put "
            "no barrier or backward pass under a condition that only some meet."
        )
    else:
        fix = "Look at what that line waits for."
    stacks = {
        str(rank.number): {"step": rank.done + 1, "stack": [list(place) for place in _stack(rank, True)]}
        for rank in run.ranks
    }
    culprit = at(_stack(ranks[0])) | {"ranks": stacks}
    yield Finding(
        "hang", evidence, fix, None if alike or len(ranks) == 1 else ranks[0].number, culprit=culprit
    )


def _stack(rank: Rank, whole: bool = False) -> list[Place]:
    """Innermost first."""
    return [Place(*frame[:3]) for frame in (stall_of(rank) or {}).get("stack", []) if whole or not frame[3]]


def _describe(rank: Rank) -> str:
    if (stall := stall_of(rank)) is None:
        return f"Rank {rank.number} is silent after step {rank.done}: it has ended, or is frozen."
    doing = {"exchange": "waits for the other ranks", "data": "waits for data"}.get(
        stall["cause"], "is stuck"
    )
    where = "".join(f" in {place}" for place in _stack(rank)[:1])
    return f"Rank {rank.number} {doing} at step {stall['step']}{where}."
