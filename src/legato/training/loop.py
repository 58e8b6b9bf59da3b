"""The training loop."""

from collections import deque
from dataclasses import dataclass, field

import torch

from legato.batching.feed import Feed, Update
from legato.distributed.signals import on_stop_signal
from legato.distributed.world import World
from legato.errors import LegatoError
from legato.progress import log
from legato.trace.events import Cause
from legato.trace.recorder import Recorder
from legato.training.checkpoints import Checkpoints
from legato.training.history import History
from legato.training.monitor import Monitor
from legato.training.schedule import ScheduleSettings
from legato.training.scoring import Result, Scorer
from legato.training.update import Outcome, Pending, Updater

LAG = 2  # updates that the host runs ahead of the outcomes it has read
MOST_SKIPS = 30  # in a row; enough for fp16's scale to fall all the way


@dataclass(frozen=True)
class Intervals:
    log: int
    validate: int
    checkpoint: int


@dataclass(kw_only=True)
class Loop:
    """Every decision rests on the step number or on an outcome, so every rank takes it at the same step."""

    feed: Feed
    updater: Updater
    schedule: ScheduleSettings
    scorer: Scorer | None
    checkpoints: Checkpoints
    monitor: Monitor
    recorder: Recorder
    history: History
    every: Intervals
    world: World
    _pending: deque[Pending] = field(default_factory=deque)
    _asked_to_stop: bool = False  # this rank got a signal
    _stopping: bool = False  # all ranks know
    _skips: int = 0

    def run(self) -> None:
        """Train to the feed's last step, or until a signal; either way it ends with a checkpoint."""
        self.updater.task.train()
        with on_stop_signal(self._ask_to_stop):
            self.recorder.enter(Cause.DATA)
            for update in self.feed.updates():
                self._step(update)
                if self._stopping:
                    break
                self.recorder.enter(Cause.DATA)
            self.checkpoints.wait()

    def _ask_to_stop(self) -> None:
        self._asked_to_stop = True

    def _step(self, update: Update) -> None:
        step, last, plan = update.step + 1, self.feed.steps.stop, self.feed.plan
        factor = self.schedule.factor(step * plan.seconds_per_step, last * plan.seconds_per_step)
        self._pending.append(self.updater(update, factor, self.recorder, self._asked_to_stop))
        self.recorder.enter(Cause.LOG)
        while len(self._pending) > LAG:
            self._read()
        validate = self.scorer is not None and (step % self.every.validate == 0 or step == last)
        save = step % self.every.checkpoint == 0 or step == last
        if validate or save or self._stopping:
            self._pause(validate, save, row=step == last)
        self.checkpoints.check()
        self.recorder.end_step(step, audio=update.audio, padded=update.padded)

    def _read(self, write: bool = True) -> None:
        outcome = self._pending.popleft().read()
        self.monitor.observe(outcome)
        self._react(outcome)
        if write and outcome.step % self.every.log == 0:
            self.monitor.write_row()

    def _pause(self, validate: bool, save: bool, row: bool) -> None:
        """Catch up with the device, then validate, log and save what is due."""
        while self._pending:
            self._read(write=len(self._pending) > 1)  # this step's row waits for its validation
        try:
            result = self._validate() if validate else None
        except Exception:
            self._save()  # the training itself is sound
            self.checkpoints.wait()
            raise
        if result or row or self.history.step % self.every.log == 0:
            self.monitor.write_row(result)
        best = result is not None and self.history.model_step == self.history.step
        if save or best or self._stopping:
            self._save()

    def _save(self) -> None:
        if self.world.leads:
            self.recorder.enter(Cause.CHECKPOINT)
            self.checkpoints.save(self.updater.task, self.updater.state(), self.history)

    def _validate(self) -> Result:
        assert self.scorer is not None
        self.recorder.enter(Cause.VALIDATE)
        self.world.copy_from_leader(self.updater.buffers())  # score the model that will be saved
        try:
            with self.updater.precision.autocast():
                result = self.scorer()
        except torch.OutOfMemoryError as error:
            raise LegatoError(
                f"Validation ran out of memory at step {self.history.step}. Run the same command with a "
                "lower batch.memory_gb, which resumes. If one long clip is the cause, cut it in pieces."
            ) from error
        if (goal := self.updater.task.goal) not in result.measures:
            raise LegatoError(f"The task's goal is {goal!r}, but it scores only {list(result.measures)}.")
        self.history.validated(result.measures, goal)
        self.recorder.enter(Cause.LOG)
        return result

    def _react(self, outcome: Outcome) -> None:
        self._stopping |= outcome.stop
        self._skips = self._skips + 1 if outcome.skipped else 0
        if outcome.out_of_memory:
            raise LegatoError(
                f"A rank ran out of memory at step {outcome.step}. Run the same command with a lower "
                "batch.memory_gb: it resumes from the last checkpoint, with the same clips in each update."
            )
        if self._skips >= min(MOST_SKIPS, self.feed.steps.stop):
            raise LegatoError(
                f"The loss or its gradient was not finite in {self._skips} updates in a row, up to step "
                f"{outcome.step}. None of them changed the weights. "
                "Try a lower optimizer.rate or precision=fp32, with a new --out."
            )
        # In fp16 an overflow now and then is how the loss scale finds its level.
        if self._skips == 1 and self.updater.precision.name != "fp16":
            log.warning(f"Skipped update {outcome.step}: its loss or gradient is not finite.")
