"""Makes a run fail on demand: the file `raise` names the place and the rank."""

import time
from contextlib import suppress
from pathlib import Path

import legato


class Fragile(legato.Callback):
    def on_start(self, run):
        task = run.task
        score = task.score

        def fail_in(place):
            with suppress(FileNotFoundError):
                if Path("raise").read_text() in (f"{place} {rank}" for rank in range(run.rank, 2, run.ranks)):
                    raise ArithmeticError(f"planted in {place}")

        def failing_score(batch):
            fail_in("score")
            return score(batch)

        task.register_forward_pre_hook(lambda *_: fail_in("forward"))
        next(task.parameters()).register_hook(lambda _: fail_in("backward"))
        task.score = failing_score

    def on_step(self, run):
        time.sleep(0.01)  # or the run could end before its mishap comes
