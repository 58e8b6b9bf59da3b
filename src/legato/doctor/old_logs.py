"""The verdict that the log of an older trainer allows: wav2letter, TensorFlowASR, Coqui and Mozilla TTS."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from legato.doctor.findings.exchange import COSTLY_WIRE
from legato.doctor.findings.finding import WORTH_FIXING, Finding, duration
from legato.doctor.report import Report, assemble
from legato.errors import LegatoError

BACKWARD_PER_FORWARD = 2  # in arithmetic
NUMBER, CLOCK = r"\d+(?:\.\d+)?(?:e-?\d+)?", r"(?:\d+ days?, )?\d+(?::\d\d)+"
COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
LIMITS = "The log has no more than these times. `legato doctor -- COMMAND` sees the rest."


@dataclass
class _Log:
    trainer: str
    steps: int
    time: dict[str, float]  # seconds in a step, by cause


def read_log(path: Path) -> Report:
    raw = path.read_bytes()
    text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", "replace")
    lines = COLOUR.sub("", text).splitlines()  # also at the carriage returns of progress bars
    log = next(
        filter(None, (read(lines) for read in (_wav2letter, _tensorflowasr, _coqui_tts, _coqui_stt))), None
    )
    if log is None or not (step := sum(log.time.values())) > 0:
        raise LegatoError(
            f"{path} has no timed steps of wav2letter, TensorFlowASR, Coqui STT, Coqui Trainer or Mozilla "
            "TTS."
        )
    findings = sorted(_judge(log, step), key=lambda finding: -(finding.speedup or 1))
    time = {cause: seconds / step for cause, seconds in log.time.items()}
    return assemble(
        findings, steps=log.steps, step_seconds=step, time=time, trainer=log.trainer, not_measured=[LIMITS]
    )


def _judge(log: _Log, step: float) -> Iterator[Finding]:
    time = defaultdict(float, log.time)
    gains = {cause: step / max(step - time[cause], step / 100) for cause in ("exchange", "validate", "data")}
    if gains["exchange"] >= COSTLY_WIRE:
        evidence = (
            f"`bwd`, which includes the all-reduce, takes {duration(time['backward'] + time['exchange'])} "
            f"of a step of {duration(step)}. "
            f"Computing explains about {duration(time['backward'])}, twice the forward pass. The log cannot "
            "tell the wire from waiting for a slow rank."
        )
        fix = "Give each GPU more audio for each exchange, use a faster link, or stay on one machine."
        yield Finding("network", evidence, fix, speedup=gains["exchange"])
    if gains["validate"] >= WORTH_FIXING:
        evidence = f"Evaluation takes {time['validate'] / step:.0%} of the time."
        key = " Raise eval_interval_steps." if log.trainer == "TensorFlowASR" else ""
        yield Finding(
            "side-work", evidence, "Evaluate less often, or on a subset." + key, speedup=gains["validate"]
        )
    if gains["data"] >= WORTH_FIXING:
        evidence = (
            f"The loop waits for data {time['data'] / step:.0%} of the time. The log cannot tell CPU work "
            "from blocked reads or too few workers."
        )
        yield Finding(
            "loader-cpu",
            evidence,
            "Run the command under `legato doctor`, which names the cause.",
            speedup=gains["data"],
        )


def _seconds(clock: str) -> float:
    days, _, rest = clock.rpartition(", ")
    parts = reversed(rest.split(":"))
    return float(
        sum(int(part) * 60**n for n, part in enumerate(parts)) + 86400 * int(days.split()[0] if days else 0)
    )


def _wav2letter(lines: list[str]) -> _Log | None:
    rows = [dict(re.findall(r"([\w()/-]+): +([\d:.]+)", line)) for line in lines if "bch(ms)" in line]
    names = "bch", "smp", "fwd", "bwd", "optim"
    if not (
        rows := [
            row for row in rows if all(re.fullmatch(NUMBER, row.get(f"{name}(ms)", "")) for name in names)
        ]
    ):
        return None
    step, data, forward, backward, optimizer = (
        statistics.median(float(row[f"{name}(ms)"]) for row in rows) / 1000 for name in names
    )
    computing = min(backward, BACKWARD_PER_FORWARD * forward)
    time = {
        "data": data,
        "forward": forward,
        "backward": computing,
        "exchange": backward - computing,
        "optimizer": optimizer,
    }
    ran = sum(_seconds(row["runtime"]) for row in rows if re.fullmatch(CLOCK, row.get("runtime", "")))
    return _Log(
        "wav2letter", round(ran / step) if step else 0, time | {"other": max(0.0, step - sum(time.values()))}
    )


def _tensorflowasr(lines: list[str]) -> _Log | None:
    """The training bar's clock runs on through each evaluation."""
    marks: list[tuple[int, float, float]] = []  # a step, the bar's clock, and the evaluation so far
    evaluations: dict[int, float] = {}
    for line in lines:
        if found := re.search(rf"\[Eval\] \[Step (\d+)\].*?\[({CLOCK})<", line):
            evaluations[int(found[1])] = _seconds(found[2])
        elif found := re.search(rf"\[Train\].*?(\d+)/\d+ \[({CLOCK})<", line):
            marks.append((int(found[1]), _seconds(found[2]), sum(evaluations.values())))
    if not marks:
        return None
    # From one evaluation's start to another's, so that the window holds whole cycles.
    cycles = list({mark[0]: mark for mark in reversed(marks) if mark[0] in evaluations}.values())[::-1]
    first, last = (
        (cycles[0], cycles[-1])
        if len(cycles) > 1
        else (marks[0] if len(marks) > 1 else (0, 0.0, 0.0), marks[-1])
    )
    steps, seconds, evaluating = (after - before for before, after in zip(first, last, strict=True))
    if steps <= 0:
        return None
    return _Log(
        "TensorFlowASR",
        marks[-1][0],
        {"validate": evaluating / steps, "other": max(0.0, seconds - evaluating) / steps},
    )


def _coqui_tts(lines: list[str]) -> _Log | None:
    """Coqui Trainer prints `step_time` and `loader_time`, and Mozilla TTS `StepTime` and `LoaderTime`."""
    text = "\n".join(lines)
    step, data = (
        list(map(float, re.findall(rf"(?i)(?<![\w]){name}_?time: *({NUMBER})", text)))
        for name in ("step", "loader")
    )
    if not step:
        return None
    steps = max(map(int, re.findall(r"(?i)global_?step: *(\d+)", text)), default=len(step))
    time = {
        name: statistics.mean(values[1:] or values)
        for name, values in (("other", step), ("data", data))
        if values
    }
    return _Log("Coqui Trainer or Mozilla TTS", steps, time)


def _coqui_stt(lines: list[str]) -> _Log | None:
    latest: dict[tuple[str, ...], tuple[float, int]] = {}
    for line in lines:
        if found := re.search(
            rf"Epoch (\d+) \| +(Training|Validation) \| Elapsed Time: ({CLOCK}) \| Steps: (\d+)"
            r"(?:.*Dataset: (.*))?",
            line,
        ):
            latest[found[2], found[1], found[5]] = _seconds(found[3]), int(found[4])
    if not (steps := sum(count for key, (_, count) in latest.items() if key[0] == "Training")):
        return None
    names = {"other": "Training", "validate": "Validation"}
    return _Log(
        "Coqui STT",
        steps,
        {
            cause: sum(s for key, (s, _) in latest.items() if key[0] == name) / steps
            for cause, name in names.items()
        },
    )
