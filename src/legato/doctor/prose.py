"""A report in a few plain sentences."""

from legato.doctor.findings.finding import WRONG, duration, size
from legato.doctor.report import Report, heading
from legato.progress import plural

CAUSES = {
    "data": "waiting for data",
    "forward": "forward",
    "backward": "backward",
    "wire": "on the wire",
    "waiting": "waiting for a rank",
    "exchange": "exchange",
    "optimizer": "optimizer",
    "validate": "evaluation",
    "checkpoint": "saving",
    "log": "logging",
    "other": "other",
}


def overview(report: Report) -> str:
    if report["step_seconds"] is None:
        return " ".join(
            [f"It saw {plural(report['steps'], 'step')}."] * bool(report["steps"])
            + list(map(_load, report["machines"][:4]))
        )
    ranks = f" on {plural(report['ranks'], 'rank')}" if report["ranks"] else ""
    shares = sorted(report["time"].items(), key=lambda item: -item[1])
    parts = ", ".join(f"{CAUSES[cause]} {share:.0%}" for cause, share in shares if share >= 0.01)
    after = (
        f"After {plural(warm_up['steps'], 'step')} of warm-up, a" if (warm_up := report["warm_up"]) else "A"
    )
    return (
        f"{plural(report['steps'], 'step')}{ranks}. {after} step takes {duration(report['step_seconds'])}: "
        f"{parts}."
    )


def _load(machine: Report) -> str:
    if machine["cores_busy"] is None:
        return "The command ended before its load could be measured."
    rates = {"read": "disk_read", "wrote": "disk_written"}
    parts = [f"kept {machine['cores_busy']:.1f} of {plural(machine['cores'], 'core')} busy"]
    parts += [f"{verb} {size(machine[key])}/s" for verb, key in rates.items() if machine[key] is not None]
    parts += [
        f"kept GPU {gpu['index']} {gpu['busy']:.0%} busy"
        for gpu in machine["gpus"]
        if gpu["busy"] is not None
    ]
    return f"On {machine['host']} it {', '.join(parts)}; the machine sent {size(machine['network_sent'])}/s."


def gain(finding: Report) -> str:
    if finding["speedup"] is None:
        return "the training is wrong" if finding["kind"] in WRONG[1:] else ""
    return f"{finding['speedup']:.1f} times as fast if fixed"


def comparison(against: Report) -> str:
    unit = "audio per second" if against["by"] == "audio" else "steps per second"
    text = f"This run has {against['speedup']:.2f} times the other's {unit}"
    text += f"; {against['predicted']:.2f} was predicted." if against["predicted"] else "."
    return text + "".join(
        f" {name.capitalize()}: {', '.join(against[name])}."
        for name in ("fixed", "remaining", "new")
        if against[name]
    )


def findings(report: Report) -> list[str]:
    lines = [] if report["findings"] else [report["verdict"]]
    for number, finding in enumerate(report["findings"], 1):
        title = f"{number}. {heading(finding)} [{finding['kind']}]"
        lines += [
            ": ".join(filter(None, [title, gain(finding)])),
            f"   {finding['evidence']}",
            f"   Fix: {finding['fix']}",
        ]
    return lines


def whole(report: Report) -> list[str]:
    lines = [
        overview(report),
        *findings(report),
        *(f"Not measured. {note}" for note in report["not_measured"]),
    ]
    return [*filter(None, lines), *([comparison(report["against"])] if "against" in report else [])]
