"""Turns the outcomes of updates into a run's history, its rows of metrics and the live display."""

import math
import time
from collections import deque
from typing import Any

from legato.progress import Bar, log
from legato.trace.events import Cause
from legato.trace.recorder import Recorder
from legato.training.history import History, finite
from legato.training.logbook import Logbook
from legato.training.scoring import Result, describe
from legato.training.update import Outcome

RECENT = 50  # updates behind the live figures
TERM = "loss_"


class Monitor:
    """Every rank keeps the history, so that all decide alike. Only the leader has a logbook."""

    def __init__(
        self, history: History, recorder: Recorder, bar: Bar, logbook: Logbook | None, steps_per_epoch: int
    ) -> None:
        self._history, self._recorder, self._bar, self._logbook = history, recorder, bar, logbook
        self._steps_per_epoch = steps_per_epoch
        self._earlier = dict(history.causes)
        self._ticked, self._rate = time.perf_counter(), 0.0
        self._losses: deque[float] = deque(maxlen=RECENT)
        self._recent = deque([self._totals()], maxlen=RECENT + 1)

    def tick(self) -> None:
        """Bring the history's clocks up to now."""
        now, history = time.perf_counter(), self._history
        waited = self._waited()
        history.causes |= {name: self._earlier.get(name, 0) + s for name, s in self._recorder.totals.items()}
        history.seconds += now - self._ticked
        self._add(seconds=now - self._ticked, waiting=self._waited() - waited)
        self._ticked = now

    def observe(self, outcome: Outcome) -> None:
        history = self._history
        history.step, self._rate = outcome.step, outcome.rate
        history.audio += outcome.audio
        history.skipped += outcome.skipped
        self._add(audio=outcome.audio)
        if not outcome.skipped:
            self._add(updates=1, norm=outcome.norm, **{TERM + name: x for name, x in outcome.terms.items()})
            self._losses.append(sum(outcome.terms.values()))
        self.tick()
        self._show()

    def write_row(self, validation: Result | None = None) -> None:
        self.tick()
        row = self._row(self._history.window)
        self._history.window, self._history.loss = {}, row["loss"]
        if validation is not None:
            row |= {f"valid_{name}": finite(value) for name, value in validation.measures.items()}
            self._announce(validation)
        if self._logbook is not None:
            self._logbook.write(row, validation.samples if validation else [])
            if validation and validation.shown:
                self._logbook.gallery.show(self._history.step, validation.shown)

    def _row(self, window: dict[str, float]) -> dict[str, Any]:
        updates = window.get("updates") or math.nan
        terms = {name: total / updates for name, total in window.items() if name.startswith(TERM)}
        return {
            "step": self._history.step,
            "epoch": self._history.step / self._steps_per_epoch,
            "loss": sum(terms.values()) if terms else None,
            **(terms if len(terms) > 1 else {}),
            "audio_per_second": window.get("audio", 0) / window["seconds"],
            "waiting": min(1.0, window["waiting"] / window["seconds"]),
            "learning_rate": self._rate,
            "gradient_norm": finite(window.get("norm", 0) / updates),
            "skipped": self._history.skipped,
        }

    def _add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._history.window[name] = self._history.window.get(name, 0) + amount

    def _waited(self) -> float:
        return sum(self._history.causes.get(cause, 0) for cause in (Cause.DATA, Cause.EXCHANGE))

    def _totals(self) -> tuple[float, float, float]:
        return self._history.seconds, self._history.audio, self._waited()

    def _show(self) -> None:
        self._recent.append(self._totals())
        seconds, audio, waited = (
            now - then for now, then in zip(self._recent[-1], self._recent[0], strict=True)
        )
        loss = sum(self._losses) / len(self._losses) if self._losses else math.nan
        note = f"loss {loss:.3f}  {audio / seconds:,.0f} audio s/s  waiting {min(1, waited / seconds):.1%}"
        self._bar.update(self._history.step, note)

    def _announce(self, validation: Result) -> None:
        best = " (best so far)" if self._history.model_step == self._history.step else ""
        lines = [f"Validation at step {self._history.step}: {describe(validation.measures)}{best}"]
        for sample in validation.samples[:2]:
            lines += [f"  {key:>10}: {value[:200]}" for key, value in sample.items() if key != "id"]
        log.info("\n".join(lines))
