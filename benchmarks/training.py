"""Trains Conformer-S with Legato and with NeMo in turn, each in a fresh process."""

import argparse
import logging
import math
import statistics
import timeit
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import legato
from benchmarks.common import announce, corpus, in_fresh_process, memory_mb, print_table, scratch
from legato.trace.events import Cause, read_events
from legato.training.checkpoints import Checkpoints
from legato.training.precision import choose_precision

GFLOP_PER_SECOND = 2.4  # of audio, in the forward and backward passes of Conformer-S with a CTC head


@dataclass(frozen=True)
class Job:
    head: str
    source: Path
    run: Path  # Legato's, from which the peer takes the tokenizer
    precision: str
    batch_seconds: float
    warm_up: int
    steps: int
    compiled: bool = False
    band: int | None = None


@dataclass(frozen=True)
class Measured:
    audio_per_second: float
    peak_mb: float
    imports_mb: float  # resident before the model is built
    waiting: float  # the share of the time spent waiting for data
    parameters: int


def fastest_precision() -> str:
    """On many CPUs bf16 is the slower type, by up to fifty times."""
    return choose_precision("auto", torch.device("cpu"), parameters=10**7)


def steady(steps: list[tuple[float, float, float]], compiled: bool) -> tuple[float, float]:
    """Speed and the share of waiting, from each step's audio, seconds and wait.

    A late shape may need another compilation, which a long run would not notice. Such steps are left out.
    """
    limit = 3 * statistics.median(seconds for _, seconds, _ in steps) if compiled else math.inf
    audio, seconds, waiting = map(sum, zip(*(step for step in steps if step[1] < limit), strict=True))
    return audio / seconds, waiting / seconds


def time_recipe(
    recipe: str, source: Path, run: Path, warm_up: int, steps: int, settings: dict, init: Path | None = None
) -> Measured:
    """The real `legato.train`, timed by its own trace. No peer saves, so the last checkpoint is left out."""
    train, imports, peaks = legato.train, memory_mb("VmRSS"), []
    Checkpoints.save = lambda *_: peaks.append(memory_mb())
    logging.getLogger("legato").setLevel(logging.ERROR)
    settings = {
        "train.steps": warm_up + steps + 1,
        "augment.speeds": [1.0],
        "speed.compile": False,
    } | settings
    summary = train(recipe, source, out=run, settings=settings, ranks=1, init=init)
    events = read_events(run / "trace" / "rank-0.jsonl")
    timed = [event for event in events if event["kind"] == "step"][warm_up:-1]
    steps_timed = [
        (x["audio"], sum(s[1] for s in x["spans"]), sum(s[1] for s in x["spans"] if s[0] == Cause.DATA))
        for x in timed
    ]
    speed, waiting = steady(steps_timed, settings["speed.compile"])
    return Measured(speed, peaks[-1], imports, waiting, summary["parameters"])


def train_legato(job: Job) -> Measured:
    settings = {"precision": job.precision, "batch.seconds": job.batch_seconds, "speed.compile": job.compiled}
    settings |= {"model.band": job.band} if job.band else {}
    return time_recipe(f"conformer-{job.head}", job.source, job.run, job.warm_up, job.steps, settings)


def train_peer(job: Job) -> Measured:
    from benchmarks.nemo_training import train

    return train(job)


def compare(head: str, steps: int) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--precision", default=fastest_precision(), choices=["bf16", "fp32"])
    parser.add_argument("--batch-seconds", type=float, default=56)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compiled", action="store_true", help="also both sides under torch.compile")
    options = parser.parse_args()
    precision = options.precision
    title = f"Conformer-S, {head}: LibriSpeech, {options.batch_seconds:g} s per update, {precision}"
    announce(title, "torch", "nemo_toolkit", "lhotse", "torchaudio")
    ours = {"Legato": {}} | ({"Legato, pruned": {"band": 5}} if head == "transducer" else {})
    peers: dict[str, dict] = {"NeMo with Lhotse": {}}
    for sides in (ours, peers) if options.compiled else ():
        sides |= {
            f"{name}, compiled": keys | {"compiled": True, "warm_up": 8} for name, keys in sides.items()
        }
    results: dict[str, list[Measured]] = {name: [] for name in ours | peers}
    with scratch() as folder:
        for number in range(options.rounds):
            job = Job(
                head,
                corpus("librispeech/train"),
                folder / str(number),
                precision,
                options.batch_seconds,
                3,
                options.steps,
            )
            for name, keys in ours.items():
                results[name].append(in_fresh_process(train_legato, replace(job, run=job.run / name, **keys)))
            for name, keys in peers.items():
                results[name].append(
                    in_fresh_process(train_peer, replace(job, run=job.run / "Legato", **keys))
                )
    report(results, "NeMo with Lhotse")
    rate = matrix_rate(precision)
    best = max(statistics.median(one.audio_per_second for one in results[name]) for name in ours)
    share = (
        f" Legato's best row reaches {best * GFLOP_PER_SECOND / rate:.0%} of that." if head == "ctc" else ""
    )
    print(f"Large matrix products run at {rate:.0f} GFLOP/s here.{share}")


def matrix_rate(precision: str) -> float:
    square = torch.randn(2048, 2048, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    return 2 * 2048**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=20)) / 1e9


def report(results: dict[str, list[Measured]], baseline: str) -> None:
    rows, base = [], statistics.median(one.audio_per_second for one in results[baseline])
    for name, rounds in results.items():
        speeds = sorted(one.audio_per_second for one in rounds)
        figures = [(x.audio_per_second, x.peak_mb, x.peak_mb - x.imports_mb, x.waiting) for x in rounds]
        speed, peak, own, waiting = map(statistics.median, zip(*figures, strict=True))
        spread = f"{speed:.1f}" + (f" ({speeds[0]:.1f} to {speeds[-1]:.1f})" if len(speeds) > 1 else "")
        memory = f"{peak:,.0f}", f"{own:,.0f}"
        rows.append(
            [name, f"{rounds[0].parameters:,}", spread, f"{speed / base:.2f}", *memory, f"{waiting:.2%}"]
        )
    header = [
        "Trainer",
        "Parameters",
        "Audio seconds per second",
        "Ratio",
        "Peak MB",
        "Beyond imports",
        "Waiting",
    ]
    print_table(header, rows)
