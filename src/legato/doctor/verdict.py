"""Asks every family of findings, and puts their answers in order."""

from legato.doctor.findings import (
    agreement,
    exchange,
    hang,
    loader,
    machine,
    operators,
    shapes,
    side_work,
    threads,
)
from legato.doctor.findings.finding import WRONG, Finding, merged
from legato.doctor.traces import Run

OF_A_RANK = threads.find, loader.find, shapes.padding, shapes.new_shapes, operators.find, side_work.find
# A cause, and the kinds in which its cost shows as well.
EXPLAINS = {
    "threads": ("loader-cpu", "workers", "storage", "straggler", "network", "slow-sample", "host-bound"),
    "new-shapes": ("side-work", "loader-cpu", "memory-growth"),
    "host-sync": ("side-work", "loader-cpu"),
    "host-bound": ("side-work", "loader-cpu"),
    "cpu-fallback": ("host-sync",),
    "throttled": ("straggler",),
}


def judge(run: Run) -> list[Finding]:
    findings = merged(run, (one for rank in run.timed for find in OF_A_RANK for one in find(run, rank)))
    findings += [*hang.find(run), *agreement.find(run), *exchange.find(run)]
    for one in run.machines:
        findings += machine.find(run, one)
        findings += [] if run.ranks else threads.from_outside(run, one)
    findings = [
        one for one in findings if not any(_explains(cause, one) for cause in findings if cause is not one)
    ]
    # The same sentence from several meters of one machine is one finding.
    findings = list({(one.kind, one.evidence): one for one in findings}.values())
    return sorted(findings, key=lambda one: _order(one, findings))


def _share(finding: Finding) -> float:
    return 1 - 1 / (finding.speedup or 1)


def _explains(cause: Finding, other: Finding) -> bool:
    if cause.rank is not None and cause.rank == other.rank and "straggler" in (cause.kind, other.kind):
        symptom = other.routine if cause.kind == "straggler" else not cause.routine
    else:
        outside_loader = other.kind != "loader-cpu" or other.routine or cause.kind == "threads"
        symptom = other.kind in EXPLAINS.get(cause.kind, ()) and outside_loader
    return symptom and cause.speedup is not None and _share(cause) >= _share(other) / 2


def _order(finding: Finding, findings: list[Finding]) -> tuple[float, float, bool]:
    rival = next((other for other in findings if other.kind == finding.before), finding)
    gain = max(rival.speedup or 1, finding.speedup or 1) + (finding.kind == "idle-device") * 1000
    return WRONG.index(finding.kind) if finding.kind in WRONG else len(WRONG), -gain, not finding.before
