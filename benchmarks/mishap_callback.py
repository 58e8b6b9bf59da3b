"""Makes a run fail on demand: the file `raise` names the place and the rank."""

import time
from contextlib import suppress
from pathlib import Path

import legato


class Fragile(legato.Callback):
    def on_start(self, run):
        task = run.task

        def fail_in(place):
            with suppress(FileNotFoundError):
                if Path("raise").read_text() in (f"{place} {rank}" for rank in range(run.rank, 2, run.ranks)):
                    raise ArithmeticError(f"planted in {place}")

        def before_encoder(*_):
            fail_in("forward" if task.training else "score")

        task.encoder.register_forward_pre_hook(before_encoder)
        next(task.parameters()).register_hook(lambda _: fail_in("backward"))

    def on_step(self, run):
        time.sleep(0.01)  # or the run could end before its mishap comes
