"""Mishaps at random moments of real runs. Each must resume to the weights of an undisturbed run."""

import argparse
import os
import random
import shutil
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

import legato
from benchmarks.common import announce, corpus, print_table, scratch
from benchmarks.forked import Command

STEPS = 40
PATIENCE = 120  # seconds for one command, beyond which it hangs
SETTINGS = {
    "model.encoder.blocks": 1,
    "model.encoder.width": 32,
    "batch.seconds": 12,
    "train.steps": STEPS,
    "checkpoint.every": 15,
    "valid.every": 12,
    "log.every": 1,
    "callbacks": f"[{Path(__file__).with_name('mishap_callback.py')}:Fragile]",
}


@dataclass
class Scene:
    """A run under way, in a folder that holds `run/` and its own copy of the store."""

    folder: Path
    process: Command
    draw: random.Random

    def shard(self) -> Path:
        return self.folder / "store" / "audio-00000.pcm"


def _signal(number: int, scene: Scene) -> None:
    scene.draw.choice([os.kill, os.killpg])(scene.process.pid, number)


def _kill(scene: Scene) -> None:
    """Any one process of the job."""
    job = psutil.Process(scene.process.pid)
    ranks = [child for child in job.children() if "spawn_main" in " ".join(child.cmdline())]
    scene.draw.choice([job, *ranks]).kill()


def _raise(where: str, scene: Scene) -> None:
    (scene.folder / "raise").write_text(f"{where} {scene.draw.randrange(2)}")


def _store_away(scene: Scene) -> None:
    away = (scene.folder / "store").rename(scene.folder / "away")
    time.sleep(1)
    away.rename(scene.folder / "store")


def _zero_shard(scene: Scene) -> None:
    with scene.shard().open("r+b") as file:
        file.write(bytes(scene.shard().stat().st_size))


def _remove(name: str, scene: Scene) -> None:
    shutil.rmtree(scene.folder / name, ignore_errors=True)


# What happens, and whether the last whole step must be on disk when the command has ended.
MISHAPS: dict[str, tuple[Callable[[Scene], object], bool]] = {
    "SIGHUP": (partial(_signal, signal.SIGHUP), True),
    "SIGINT": (partial(_signal, signal.SIGINT), True),
    "SIGTERM": (partial(_signal, signal.SIGTERM), True),
    "SIGKILL": (_kill, False),
    "an error in forward": (partial(_raise, "forward"), True),
    "an error in backward": (partial(_raise, "backward"), True),
    "an error in validation": (partial(_raise, "score"), True),
    "the store is away for a second": (_store_away, True),
    "the store is removed": (partial(_remove, "store"), True),
    "a shard is truncated": (lambda scene: os.truncate(scene.shard(), 1000), True),
    "a shard is zeroed": (_zero_shard, True),
    "the index is truncated": (lambda scene: os.truncate(scene.folder / "store/index.arrow", 100), True),
    "tensorboard/ is removed": (partial(_remove, "run/tensorboard"), True),
    "trace/ is removed": (partial(_remove, "run/trace"), True),
    "model/ is removed": (partial(_remove, "run/model"), True),
    "checkpoints/ is removed": (partial(_remove, "run/checkpoints"), True),
    "the run folder is renamed": (lambda scene: (scene.folder / "run").rename(scene.folder / "old"), True),
}


class Trials:
    def __init__(self, folder: Path, train: Path, valid: Path) -> None:
        self._folder = folder
        self._train = train
        self._valid = valid
        self._undisturbed: dict[int, bytes] = {}

    def run_undisturbed(self, ranks: int) -> None:
        folder = self._prepared(f"undisturbed-{ranks}")
        if _ended(self._start(folder, ranks)) != 0:
            raise RuntimeError((folder / "log").read_text())
        self._undisturbed[ranks] = _last_weights(folder)

    def try_one(self, kind: str, ranks: int, seed: int) -> tuple[bool, str | None]:
        """Whether the mishap ended the command, and what went wrong, if anything."""
        folder = self._prepared(f"trial-{seed}")
        draw = random.Random(seed)
        strike, saves = MISHAPS[kind]
        process = self._start(folder, ranks)
        reached = _await_step(folder, process, draw.randint(2, STEPS - 12))
        time.sleep(draw.uniform(0, 0.03))
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            strike(Scene(folder, process, draw))
        ended = _ended(process)
        wrong = _judge(folder, ended, reached if saves else 0)
        (folder / "raise").unlink(missing_ok=True)
        shutil.copytree(self._train, folder / "store", dirs_exist_ok=True)
        if wrong is None and _ended(self._start(folder, ranks)) != 0:
            wrong = "it did not resume"
        if wrong is None and _last_weights(folder) != self._undisturbed[ranks]:
            wrong = "other weights"
        if wrong is None:
            legato.load(folder / "run")
            shutil.rmtree(folder)
        return ended != 0, wrong and f"{wrong}\n{(folder / 'log').read_text()}"

    def _prepared(self, name: str) -> Path:
        return shutil.copytree(self._train, self._folder / name / "store").parent

    def _start(self, folder: Path, ranks: int) -> Command:
        words = ["train", "conformer-ctc-tiny", "--train", "store", "--valid", self._valid, "--out", "run"]
        words += ["--ranks", str(ranks), *(f"{key}={value}" for key, value in SETTINGS.items())]
        return Command(list(map(str, words)), folder)


def _await_step(folder: Path, process: Command, step: int) -> int:
    while process.poll() is None:
        with suppress(FileNotFoundError):
            if (rows := (folder / "run/metrics.jsonl").read_bytes().count(b"\n")) >= step:
                return rows
        time.sleep(0.005)
    return 0


def _ended(process: Command) -> int | None:
    """The exit status, or None after a hang. No process of the job is left."""
    deadline = time.monotonic() + PATIENCE
    while (status := process.poll()) is None and time.monotonic() < deadline:
        time.sleep(0.02)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    time.sleep(0.2)  # for the ranks to die, and let go of the run's lock
    return status


def _judge(folder: Path, status: int | None, reached: int) -> str | None:
    log = (folder / "log").read_text()
    saved = max((int(path.name[5:]) for path in folder.glob("run/checkpoints/step-*")), default=0)
    if status is None:
        return "a hang"
    if "Traceback" in log:
        return "a traceback"
    if log.count("\nError: ") > 1:
        return "several messages"
    return f"step {reached} was done, and {saved} saved" if saved < reached else None


def _last_weights(folder: Path) -> bytes:
    return (folder / f"run/checkpoints/step-{STEPS:08}/weights.safetensors").read_bytes()


def _few(manifest: Path, folder: Path) -> Path:
    path = folder / manifest.name
    path.write_text("".join(manifest.read_text().splitlines(keepends=True)[:8]))
    return path


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=4, help="trials at once; many of them only wait")
    parser.add_argument("--only", choices=list(MISHAPS), help="the trials of one mishap")
    options = parser.parse_args()
    announce(f"{options.count} mishaps: a very small Conformer on AN4, {STEPS} steps", "torch")
    kinds = list(MISHAPS)
    cases = [(kinds[seed % len(kinds)], 2 if seed % 4 == 0 else 1, seed) for seed in range(options.count)]
    cases = [case for case in cases if options.only in (None, case[0])]
    with scratch() as folder, ThreadPoolExecutor(options.jobs) as pool:
        train = legato.pack(corpus("an4/test.jsonl"), folder / "train").path
        valid = legato.pack(
            _few(corpus("an4/valid.jsonl"), folder), folder / "valid", audio_root=corpus("an4")
        ).path
        trials = Trials(folder, train, valid)
        list(pool.map(trials.run_undisturbed, (1, 2)))
        results = defaultdict(list)
        for case, (ended, wrong) in zip(
            cases, pool.map(lambda case: trials.try_one(*case), cases), strict=True
        ):
            results[case[0]].append((ended, wrong is None))
            if wrong:
                print(f"{case}: {wrong}", file=sys.stderr, flush=True)
    results["all"] = [one for outcomes in results.values() for one in outcomes]
    rows = [
        [kind, str(len(ones)), *(str(sum(x)) for x in zip(*ones, strict=True))]
        for kind, ones in results.items()
    ]
    print_table(["Mishap", "Trials", "Ended the run", "Resumed to the same bits"], rows)


if __name__ == "__main__":
    main()
