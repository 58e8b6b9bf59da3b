"""Sorts the time that a foreign script spends between the calls that the probe sees.

What comes in bursts is side work. What comes in every step prepares the batch if it stands before the call of
the model, and is side work if it stands after.
"""

from legato.doctor.culprits import Samples
from legato.doctor.traces import Event, Rank, spent

BURST = 3  # times the usual
LEAST_BURST = 0.25  # of a usual step
TRAINING = "module", "update", "compile"


def stall(step: Event) -> float:
    """Work that only queues kernels, or only waits for them, holds nothing up."""
    return min(spent(step, "other"), spent(step, "other", clock=1))


def bursts(rank: Rank) -> tuple[float, list[Event]]:
    """Their seconds, and their steps. The usual is a low quantile, since they may be frequent."""
    each = sorted(stall(step) / step.get("count", 1) for step in rank.steady)
    usual = each[len(each) // 4]
    least = max(BURST * usual, usual + LEAST_BURST * rank.usual())
    steps = [step for step in rank.steady if stall(step) > least + usual * (step.get("count", 1) - 1)]
    return sum(stall(step) - usual * step.get("count", 1) for step in steps), steps


def _routine(rank: Rank, side: str) -> tuple[float, Samples, float]:
    seconds, steps = bursts(rank)
    bursting = {step["step"] for step in steps}
    calm = [step for step in rank.steady if step["step"] not in bursting]
    whole = Samples.of(rank, "before", "after", steps=calm)
    return sum(map(stall, rank.steady)) - seconds, Samples.of(rank, side, steps=calm), whole.seconds or 1.0


def preparing(rank: Rank) -> tuple[float, Samples]:
    seconds, samples, whole = _routine(rank, "before")
    samples = samples.without(*TRAINING, "log", "save")
    # Where no module was seen to be called, this time includes the model.
    return seconds * samples.seconds / whole if rank.fact("forwards") else 0.0, samples


def tidying(rank: Rank) -> tuple[float, Samples]:
    seconds, after, whole = _routine(rank, "after")
    updates_here = not rank.setting.get("optimizer", True) or (
        rank.fact("traffic", "sums") and rank.time["exchange"] > seconds / 2
    )
    after = after.tagged("log", "save", "module") if updates_here else after.without("update", "compile")
    before = _routine(rank, "before")[1].tagged("log", "save")
    samples = Samples(rank, {**after.weights, **before.weights})
    return seconds * samples.seconds / whole, samples
