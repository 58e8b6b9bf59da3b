"""The training loop."""

import statistics
import time
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from legato.batching.feed import Update
from legato.distributed import link
from legato.distributed.devices import device_name
from legato.distributed.signals import on_stop_signal
from legato.distributed.world import World
from legato.errors import LegatoError, first_line
from legato.oom import is_out_of_memory
from legato.progress import amount, log, plural
from legato.trace.events import Cause
from legato.trace.recorder import Recorder
from legato.training import health
from legato.training.acceleration import COMPILING_HARMS, COMPILING_REPAYS, quiet_collector
from legato.training.average import TRAINED
from legato.training.calling import Calls
from legato.training.checkpoints import Checkpoints
from legato.training.history import History
from legato.training.monitor import Monitor
from legato.training.schedule import ScheduleSettings
from legato.training.scoring import Result, Scorer
from legato.training.skips import Skips
from legato.training.supply import Supply
from legato.training.update import Awaited, Updater

FIRST_CHECK = 20  # updates, after which unconnected parameters and ranks that drift apart show
COMPUTING = Cause.FORWARD, Cause.BACKWARD, Cause.EXCHANGE, Cause.OPTIMIZER
BLANKS_END = 200, 2000  # updates; a recogniser should speak by a fifth of its run, within these bounds


@dataclass(frozen=True)
class Intervals:
    log: int
    validate: int
    checkpoint: int
    validation_share: float | None  # of the wall time, at most


def _clocks() -> dict[str, float]:
    """CPU time that passes while the loop waits tells decoding from a blocked read."""
    return {"seconds": time.perf_counter(), "cpu": time.process_time()}


class _OutOfMemory(Exception):
    """The update after `history.step` changed nothing, nor has any since."""


def _lasting_shortage(step: int, error: Exception) -> LegatoError:
    return LegatoError(
        f"Memory ran out at step {step}, in work that smaller batches do not shrink "
        f"({first_line(error)}). Free the device. The same command resumes from the last checkpoint."
    )


@dataclass(kw_only=True)
class Loop:
    """Every decision rests on the step number or on an outcome, so every rank takes it at the same step."""

    supply: Supply
    steps: range
    updater: Updater
    schedule: ScheduleSettings
    scorer: Scorer | None
    checkpoints: Checkpoints
    monitor: Monitor
    skips: Skips
    recorder: Recorder
    history: History
    every: Intervals
    kept_best: int
    world: World
    calls: Calls
    patience: int | None
    may_compile: bool  # once the run shows itself long enough
    gbit: float | None  # of the link, if there are several ranks
    _pending: deque[Awaited] = field(default_factory=deque)
    _asked_to_stop: bool = False  # this rank got a signal
    _stopping: bool = False  # all ranks know
    _fetch: dict[str, float] = field(default_factory=dict)  # the latest wait for data
    _saved: int = 0
    _plain_pace: float | None = None  # seconds for a step, before the run chose to compile
    _failure: LegatoError | None = None  # why they stop, if not for a signal

    def run(self) -> None:
        """Train to the last step, or until a signal or a lasting fault; each ends with a checkpoint."""
        self.updater.task.train()
        with on_stop_signal(self._ask_to_stop), quiet_collector():
            self.calls.call("on_start")
            while not self._train():
                self._make_room()
            self._finish_saving()
        self.calls.call("on_end")
        if (failure := self._failure or self._own_failure) is not None:
            raise failure

    @property
    def _own_failure(self) -> Exception | None:
        """An error on this rank that leaves the training sound, so that the run saves before it ends."""
        return self.calls.error or self.updater.accelerator.error

    def _ask_to_stop(self) -> None:
        self._asked_to_stop = True

    def _train(self) -> bool:
        """False if it ended because a rank ran out of memory."""
        self._await(self.history.step + 1)
        with closing(self.supply.feed(range(self.history.step, self.steps.stop)).updates()) as updates:
            for update in updates:
                self._fetch = {name: now - self._fetch[name] for name, now in _clocks().items()}
                try:
                    self._step(update)
                except _OutOfMemory:
                    return False
                except Exception as error:
                    if is_out_of_memory(error):
                        raise _lasting_shortage(update.step + 1, error) from error
                    raise
                if self._stopping:
                    break
                self._await(update.step + 2)
        return True

    def _await(self, step: int) -> None:
        self.recorder.step = min(step, self.steps.stop)
        self.recorder.enter(Cause.DATA)
        self._fetch = _clocks()

    def _make_room(self) -> None:
        self._pending.clear()
        self.updater.go_on()
        try:
            self.supply.shrink(self.history.step)
        except LegatoError:
            self._rescue()
            raise
        self.history.budgets[device_name(self.world.device)] = self.supply.budget
        log.warning(
            f"A rank ran out of memory at step {self.history.step + 1}. The update is redone with the same "
            f"clips, and micro-batches are now held to {max(0, self.supply.budget) / 1e9:.3g} GB."
        )

    def _step(self, update: Update) -> None:
        step, last, plan = update.step + 1, self.steps.stop, self.supply.plan
        factor = self.schedule.factor(step, last, plan.seconds_per_step)
        stop = self._asked_to_stop or self.calls.told_to_stop or self._own_failure is not None
        self._pending.append(self.updater(update, factor, self.recorder, stop))
        self.recorder.enter(Cause.LOG)
        self.calls.step = step
        self.calls.call("on_step")
        while len(self._pending) > self.updater.lag:
            self._read()
        self._stopping |= self.updater.stopping
        validate = self.scorer is not None and (step == last or self._validation_due(step))
        save = step % self.every.checkpoint == 0 or step == last
        if validate or save or self._stopping or step in (self._first_check, self._blanks_end):
            self._pause(update, validate, save)
        if self._plain_pace and step == self._first_check + FIRST_CHECK:
            self._review_compiling()
        self.checkpoints.check()
        facts: dict[str, Any] = {"audio": update.audio, "padded": update.padded, "fetch": self._fetch}
        if (began := self.updater.exchange_began) is not None:
            facts["exchange_start"] = self.recorder.since_start(began)
        self.recorder.end_step(step, **facts)

    @property
    def _first_check(self) -> int:
        """In local mode a pause changes the weights, so a resumed run pauses where an unbroken one does."""
        return min(FIRST_CHECK + (0 if self.updater.mode == "local" else self.steps.start), self.steps.stop)

    @property
    def _blanks_end(self) -> int:
        return min(max(BLANKS_END[0], self.steps.stop // 5), BLANKS_END[1])

    def _validation_due(self, step: int) -> bool:
        """Clocks differ among ranks, so the leader's decides."""
        if step % self.every.validate or self.every.validation_share is None:
            return step % self.every.validate == 0
        spent, total = self.recorder.totals[Cause.VALIDATE], sum(self.recorder.totals.values())
        return self.world.gather(spent <= self.every.validation_share * total)[0]

    def _read(self, write: bool = True) -> None:
        if (outcome := self._pending.popleft().read()).out_of_memory:
            raise _OutOfMemory
        self.monitor.observe(outcome)
        self._failure = self._failure or self.skips.observe(outcome)
        self._stopping |= outcome.stop or self._failure is not None
        if write and outcome.step % self.every.log == 0:
            self.monitor.write_row()

    def _pause(self, update: Update, validate: bool, save: bool) -> None:
        """Catch up with the device, then check, validate, log and save what is due."""
        if self.world.ranks > 1:
            self.recorder.enter(Cause.EXCHANGE)
        self.updater.settle()
        self.recorder.enter(Cause.LOG)
        while self._pending:
            self._read(write=len(self._pending) > 1)  # this step's row waits for its validation
        self._check_health(update)
        result = self._validate() if validate and not self._failure else None
        if result or self.history.step == self.steps.stop or self.history.step % self.every.log == 0:
            self.monitor.write_row(result)
        self._consider_ending(result)
        best = result is not None and self.history.step in self.history.best_steps
        if save or best or self._stopping:
            self._save()

    def _consider_ending(self, result: Result | None) -> None:
        if result is not None:
            self.calls.call("on_validation", dict(result.measures))
            if self.history.out_of_patience(self.patience):
                log.info(f"Stopping early: {plural(self.history.since_best, 'validation')} brought no gain.")
                self.calls.stop()
        if any(self.world.gather(self.calls.told_to_stop)):
            self._stopping = self.history.stopped_early = True

    def _check_health(self, update: Update) -> None:
        task, step = self.updater.task, self.history.step
        health.compare_weights(self.updater, self.world, step)
        if step == self._first_check:
            health.warn_of_idle_parameters(self.updater, self.world, len(range(self.steps.start, step)))
            self._advise(len(update))
            self._consider_compiling()
        if step == self._blanks_end:
            health.warn_of_blanks(task, update, self.world, step)

    def _pace(self) -> float:
        """The leader's median step of late, in seconds.

        By the device's clock: with an empty queue, the host ends a step at the speed of launching it.
        """
        self.recorder.flush()
        steps = [sum(spans.get(cause, 0.0) for cause in COMPUTING) for spans in self.recorder.latest]
        return self.world.gather(statistics.median(steps or [0.0]))[0]

    def _consider_compiling(self) -> None:
        left = (pace := self._pace()) * (self.steps.stop - self.history.step)
        if self.may_compile and not self.history.compiled and left > COMPILING_REPAYS:
            log.info(
                f"Compiling, which {amount(left)} of training will repay. speed.compile=false spares it."
            )
            self.history.compiled, self._plain_pace = True, pace
            self.updater.accelerator.start_compiling()

    def _review_compiling(self) -> None:
        assert self._plain_pace
        if (growth := self._pace() / self._plain_pace) > COMPILING_HARMS:
            log.warning(f"Compiled steps take {growth:.1f} times as long, so the run goes on uncompiled.")
            self.history.compiled = False
            self.updater.accelerator.stop_compiling()

    def _advise(self, micro_batches: int) -> None:
        """Say what would pay, from the link's speed and this rank's steps so far."""
        steps = self.history.step - self.steps.start - 1
        if self.gbit is None or self.updater.mode == "local" or steps < 1:
            return
        mean = {cause: self.recorder.totals[cause] / steps for cause in Cause}
        times = mean[Cause.FORWARD] + mean[Cause.BACKWARD], mean[Cause.BACKWARD] / max(1, micro_batches)
        step = link.Step(
            *times, mean[Cause.OPTIMIZER], self.updater.gradient_bytes, self.world.ranks, self.gbit
        )
        if mean[Cause.EXCHANGE] < step.exposed / 2:
            return  # the link's trial was disturbed: the steps themselves wait far less than it predicts
        if remedies := step.remedies(self.supply.plan.batch_seconds, self.updater.mode == "half"):
            log.warning(
                f"The link between ranks ({self.gbit:.3g} Gbit/s) takes {step.exposed / step.seconds:.0%} of "
                f"each step. Expect {link.describe(remedies)}."
            )

    def _save(self) -> None:
        self.recorder.enter(Cause.CHECKPOINT)
        state = self.updater.state_to_save()
        if self.world.leads:
            self.checkpoints.wait(self.recorder.tick)
            with self.updater.published():
                state |= {} if self.updater.average is None else {TRAINED: self.updater.average.other}
                self.checkpoints.save(self.updater.task, state, self.history)
        self._saved = self.history.step

    def _finish_saving(self) -> None:
        """A rank that left with an error would end the others, the writer among them."""
        self.checkpoints.wait(self.recorder.tick)
        self.world.gather(None)

    def _rescue(self) -> None:
        """The run is about to fail, but its training so far is sound."""
        if self.history.step > max(self.steps.start, self._saved):
            self._save()
        self._finish_saving()

    def _validate(self) -> Result:
        assert self.scorer is not None
        self.recorder.enter(Cause.VALIDATE)
        self.world.copy_from_leader(self.updater.buffers())  # score the model that will be saved
        if self.updater.average is not None and self.updater.mode == "local":
            self.world.copy_from_leader([self.updater.average.other])
        try:
            with ExitStack() as held, self.updater.precision.autocast():

                def rescue() -> None:
                    held.close()
                    self._rescue()

                held.enter_context(self.updater.published())
                result = self.scorer(lambda _: self.recorder.tick(), rescue)
                result = replace(result, shown=self.scorer.exhibits(rescue))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise LegatoError(
                f"Validation ran out of memory at step {self.history.step}, even with one clip at a time. "
                "Free the device, and the same command resumes. If a long clip is the cause, cut it up."
            ) from error
        if (goal := self.updater.task.goal) not in result.measures:
            self._rescue()
            raise LegatoError(f"The task's goal is {goal!r}, but it scores only {list(result.measures)}.")
        self.history.validated(result.measures, goal, self.kept_best)
        self.recorder.enter(Cause.LOG)
        return result
