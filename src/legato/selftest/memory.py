"""That a run goes on when memory is taken from it."""

import torch

from legato.callbacks import Callback, Run
from legato.selftest.check import Context, Passed, require
from legato.selftest.jobs import published_job, repeatable_job
from legato.task import Batch

SHORTAGE = 4  # the step after which it begins
STEPS = 12
LEFT = 0.5  # of the memory that a step has needed


class _TakeGpuMemory(Callback):
    """Leaves the run half of what its steps have needed, as a neighbour on the card might."""

    def __init__(self) -> None:
        self._taken: torch.Tensor | None = None

    def on_step(self, run: Run) -> None:
        if run.step == SHORTAGE - 2:  # the first steps also check kernels
            torch.cuda.reset_peak_memory_stats()
        if run.step == SHORTAGE and self._taken is None:
            needed = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
            allowed = torch.cuda.get_per_process_memory_fraction() * total - torch.cuda.memory_reserved()
            self._taken = torch.empty(
                int(min(free, allowed) - LEFT * needed), dtype=torch.uint8, device="cuda"
            )


class _RefuseLargeBatches(Callback):
    """A CPU's memory is not the run's to take, so there the shortage is acted."""

    def __init__(self) -> None:
        self._most = 0

    def on_start(self, run: Run) -> None:
        run.task.register_forward_pre_hook(lambda _, given: self._admit(*given))

    def _admit(self, batch: Batch) -> None:
        if batch.step < SHORTAGE:
            self._most = max(self._most, batch.audio.numel())
        elif batch.audio.numel() > LEFT * self._most:
            raise torch.OutOfMemoryError("acted by the self-test")


def recover(context: Context) -> Passed:
    if context.on_gpu:
        published_job(context, "conformer-ctc").run(context.folder / "run", STEPS, None, [_TakeGpuMemory()])
    else:
        repeatable_job(context).run(context.folder / "run", STEPS, None, [_RefuseLargeBatches()])
    redone = sum("is redone" in warning for warning in context.warnings)
    require(redone, "the run never ran short of memory, so nothing was shown")
    shortage = "most of the GPU's memory was taken" if context.on_gpu else "a simulated shortage"
    return Passed(f"went on in smaller micro-batches after {shortage}", {"redone": redone})
