"""Trains Conformer-S with Legato and with NeMo in turn, each in a fresh process."""

import argparse
import logging
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch

import legato
from benchmarks.common import announce, corpus, in_fresh_process, memory_mb, print_table, scratch
from legato.trace.events import Cause, read_events
from legato.training.precision import choose_precision


@dataclass(frozen=True)
class Job:
    head: str
    source: Path
    run: Path  # Legato's, from which the peer takes the tokenizer
    precision: str
    batch_seconds: float
    warm_up: int
    steps: int


@dataclass(frozen=True)
class Measured:
    audio_per_second: float
    peak_mb: float
    imports_mb: float  # resident before the model is built
    waiting: float  # the share of the time spent waiting for data
    parameters: int


def time_recipe(recipe: str, source: Path, run: Path, warm_up: int, steps: int, settings: dict) -> Measured:
    """The real `legato.train`, timed by its own trace. Only the last step's checkpoint is left out."""
    train, imports = legato.train, memory_mb("VmRSS")
    logging.getLogger("legato").setLevel(logging.ERROR)
    settings = {"train.steps": warm_up + steps + 1, "augment.speeds": [1.0]} | settings
    summary = train(recipe, source, out=run, settings=settings, ranks=1)
    events = read_events(run / "trace" / "rank-0.jsonl")
    timed = [event for event in events if event["kind"] == "step"][warm_up:-1]
    spans = [span for step in timed for span in step["spans"]]
    seconds, waiting = sum(s[1] for s in spans), sum(s[1] for s in spans if s[0] == Cause.DATA)
    speed = sum(step["audio"] for step in timed) / seconds
    return Measured(speed, memory_mb(), imports, waiting / seconds, summary["parameters"])


def train_legato(job: Job) -> Measured:
    settings = {"precision": job.precision, "batch.seconds": job.batch_seconds}
    return time_recipe(f"conformer-{job.head}", job.source, job.run, job.warm_up, job.steps, settings)


def train_peer(job: Job) -> Measured:
    from benchmarks.nemo_training import train

    return train(job)


def compare(head: str, steps: int) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--precision", default="auto", choices=["auto", "bf16", "fp32"])
    parser.add_argument("--batch-seconds", type=float, default=56)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    precision = choose_precision(options.precision, torch.device("cpu"), parameters=10**7)
    title = f"Conformer-S, {head}: LibriSpeech, {options.batch_seconds:g} s per update, {precision}"
    announce(title, "torch", "nemo_toolkit", "lhotse", "torchaudio")
    results: dict[str, list[Measured]] = {"Legato": [], "NeMo with Lhotse": []}
    with scratch() as folder:
        source = corpus("librispeech/train")
        for number in range(options.rounds):
            job = Job(head, source, folder / str(number), precision, options.batch_seconds, 3, options.steps)
            for measured, side in zip(results.values(), (train_legato, train_peer), strict=True):
                measured.append(in_fresh_process(side, job))
    report(results)


def report(results: dict[str, list[Measured]]) -> None:
    rows, medians = [], []
    for name, rounds in results.items():
        speeds = sorted(one.audio_per_second for one in rounds)
        figures = [(one.audio_per_second, one.peak_mb, one.peak_mb - one.imports_mb) for one in rounds]
        speed, peak, own = median = [statistics.median(column) for column in zip(*figures, strict=True)]
        waiting = statistics.median(one.waiting for one in rounds)
        spread = f"{speed:.1f} ({speeds[0]:.1f} to {speeds[-1]:.1f})"
        rows.append(
            [name, f"{rounds[0].parameters:,}", spread, f"{peak:,.0f}", f"{own:,.0f}", f"{waiting:.2%}"]
        )
        medians.append(median)
    rows.append(["Ratio", "", *(f"{ours / peer:.2f}" for ours, peer in zip(*medians, strict=True)), ""])
    header = ["Trainer", "Parameters", "Audio seconds per second", "Peak MB", "Beyond imports", "Waiting"]
    print_table(header, rows)
