"""The small runs that the checks train: a random model of each family, on made-up speech."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import legato
from legato.selftest import made_up
from legato.selftest.check import Context, require
from legato.trace.events import rank_file, read_events

TINY = {
    "model.encoder": {"width": 64, "blocks": 2, "heads": 2, "kernel": 9, "filters": 16, "dropout": 0},
    "model.text.tokenizer": "characters",
}
# Under these, two runs that do the same arithmetic in different ways have the same losses.
REPEATABLE = {"optimizer.name": "sgd", "optimizer.rate": 0.02, "schedule.warmup": 0, "log.every": 1}
CHECKPOINTS: dict[str, Callable[[Path], Path]] = {
    "whisper": partial(made_up.write_whisper, layers=2, width=128, vocabulary=None),
    "wav2vec2": partial(made_up.write_wav2vec2, layers=2, width=128, channels=32),
}
VALID_CLIPS = 2


@dataclass(frozen=True)
class Job:
    recipe: Any  # a name, or a Task
    train: Path
    valid: Path
    settings: Mapping[str, Any] = field(default_factory=dict)
    init: Path | None = None

    def run(
        self,
        out: Path,
        steps: int,
        more: Mapping[str, Any] | None = None,
        callbacks: Sequence[legato.Callback] = (),
        ranks: int = 1,
        validate: bool = False,
    ) -> dict[str, Any]:
        """Train up to `steps`, with `more` settings, and return the summary."""
        length = {"train.steps": steps, "train.epochs": None, "valid.every": steps}
        summary = legato.train(
            self.recipe,
            self.train,
            self.valid if validate else None,
            out=out,
            settings={**self.settings, **length, **(more or {})},
            ranks=ranks,
            init=self.init,
            callbacks=callbacks,
        )
        require(summary["steps"] == steps, f"the run ended at step {summary['steps']} of {steps}")
        # In fp16, and in cuDNN's recurrent layers, a few overflows are how the loss scale finds its level.
        require(summary["skipped"] <= steps // 2, f"{summary['skipped']} of {steps} updates were not finite")
        return summary


def family_job(context: Context, family: str) -> Job:
    """Only sizes differ from the shipped recipe. Precision and speed keep their defaults."""
    if family == "conformer-ctc" or (family == "conformer-transducer" and context.on_gpu):
        return published_job(context, family)
    settings: dict[str, Any] = {"batch.seconds": 60 if context.on_gpu else 6, "check.most_lost": 1}
    train, valid = short_clips(context)
    if family in CHECKPOINTS:
        settings["model.pretrained"] = str(_once(context.shared / family, CHECKPOINTS[family]))
        return Job(family, train, valid, settings)
    init = _once(context.shared / "dvae", partial(made_up.write_dvae, train)) if family == "xtts" else None
    return Job(f"{family}-tiny", train, valid, settings, init)


def published_job(context: Context, recipe: str) -> Job:
    """Conformer-S, on clips like LibriSpeech's, in batches that suit the device."""
    lengths = made_up.read_speech_lengths(500 if context.on_gpu else 60, np.random.default_rng(0))
    train = _once(context.shared / "long", partial(made_up.write_corpus, seconds=lengths)) / "clips.jsonl"
    settings = {"batch.seconds": 800 if context.on_gpu else 28, "check.most_lost": 1}
    return Job(recipe, train, short_clips(context)[1], settings)


def repeatable_job(context: Context, head: str = "ctc") -> Job:
    """A Conformer of two small blocks, without dropout."""
    quiet = {"model.predictor.dropout": 0} if head == "transducer" else {}
    settings = TINY | REPEATABLE | quiet | {"batch.seconds": 20, "check.most_lost": 1}
    return Job(f"conformer-{head}-tiny", *short_clips(context), settings)


def short_clips(context: Context) -> tuple[Path, Path]:
    """Manifests to train and to validate on, with clips of one to three seconds."""

    def manifest(name: str, clips: int) -> Path:
        lengths = np.random.default_rng(clips).uniform(1, 3, clips)
        write = partial(made_up.write_corpus, seconds=lengths, seed=clips)
        return _once(context.shared / name, write) / "clips.jsonl"

    return manifest("short", 200 if context.on_gpu else 40), manifest("valid", VALID_CLIPS)


def _once(folder: Path, write: Callable[[Path], object]) -> Path:
    """The first check that needs the folder writes it. One that dies meanwhile leaves no half of it."""
    if not folder.exists():
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent)) / folder.name
        write(unfinished)
        unfinished.rename(folder)
    return folder


def traced_steps(run: Path) -> list[dict[str, Any]]:
    return [event for event in read_events(rank_file(run / "trace", 0)) if event["kind"] == "step"]


def require_same_losses(run: Path, reference: Path, precision: str) -> float:
    """The largest relative difference in a step's loss or gradient norm, which rounding must explain."""
    ours, theirs = (_logged(folder) for folder in (run, reference))
    steps = sorted(ours.keys() & theirs.keys())
    require(len(steps) > len(theirs) // 2, "too few steps were finite")
    difference = float(np.max([np.abs(ours[step] / theirs[step] - 1) for step in steps]))
    allowed = 2e-3 if precision == "fp32" else 0.1
    require(difference <= allowed, f"losses or gradient norms differ by {difference:.1e} in {precision}")
    return difference


def _logged(run: Path) -> dict[int, np.ndarray]:
    rows = read_events(run / "metrics.jsonl")
    return {row["step"]: np.array([row["loss"], row["gradient_norm"]]) for row in rows if row["loss"]}
