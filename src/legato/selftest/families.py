"""A family through steps, a validation, a save and a resume, with the speed of its steps."""

import math
from typing import Any

import torch

from legato.callbacks import Callback, Run
from legato.selftest.check import Context, Passed, require
from legato.selftest.device import matrix_gflops
from legato.selftest.jobs import family_job, traced_steps
from legato.selftest.profiling import StepProfiler

PROFILED = 2  # steps
# Of Conformer-S with a CTC head, forward and backward, for each second of audio in clips of 14 s.
CONFORMER_GFLOP = 2.4


class _WeightSums(Callback):
    """A checksum of the weights at each start and end of a run."""

    def __init__(self) -> None:
        self.seen: list[tuple[int, float]] = []

    def on_start(self, run: Run) -> None:
        total = sum(weight.detach().double().abs().sum().item() for weight in run.task.parameters())
        self.seen.append((run.step, total))

    on_end = on_start


def train(context: Context, family: str) -> Passed:
    job = family_job(context, family)
    out = context.folder / "run"
    steps = (60 if family.startswith("conformer") else 16) if context.on_gpu else 5
    sums = _WeightSums()
    summary = job.run(out, steps, callbacks=[sums], validate=True)
    require(summary["valid"]["loss"] is not None, "the validation loss is not finite")
    speed = _speed(traced_steps(out)[steps // 2 : -1])

    profiler = StepProfiler(context.device, range(steps + 2, steps + 2 + PROFILED))
    job.run(out, profiler.steps[-1], callbacks=[sums, profiler], validate=True)
    start, saved, resumed, end = sums.seen
    require(math.isfinite(end[1]), "the weights are not finite")
    require(start[1] != saved[1], "training did not change the weights")
    require(resumed == saved, f"saved (step, checksum) {saved}, and resumed with {resumed}")

    audio = sum(step["audio"] for step in traced_steps(out) if step["step"] in profiler.steps)
    # Profiling slows the host, and a GPU's kernels hardly. So those are set against the steps without it.
    seconds = audio / speed if context.on_gpu else profiler.seconds
    idle = max(0.0, 1 - profiler.busy_seconds / seconds) if profiler.busy_seconds else None
    figures = {name: summary[name] for name in ("parameters", "precision", "batch_seconds", "skipped")}
    figures |= {"audio_per_second": speed, "idle": idle, "costliest": profiler.costliest}
    note = f"{speed:,.0f} audio seconds per second in {summary['precision']}"
    if idle is not None:
        note += f", idle {idle:.0%}"
    if context.on_gpu:
        figures["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9
    if family == "conformer-ctc":
        rate = matrix_gflops(context.device, summary["precision"])
        figures |= {"matrix_gflops": rate, "matrix_share": speed * CONFORMER_GFLOP / rate}
        note += f", {figures['matrix_share']:.0%} of the matrix rate ({rate:,.0f} GFLOP/s)"
    return Passed(note, figures)


def _speed(steps: list[dict[str, Any]]) -> float:
    """Audio seconds per second. A span's last number is its time on the device."""
    return sum(step["audio"] for step in steps) / sum(span[-1] for step in steps for span in step["spans"])
