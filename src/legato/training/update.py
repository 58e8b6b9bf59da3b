"""One update: forward, backward, exchange and step for each phase. Nothing here reads from the device."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from legato.batching import draws
from legato.batching.feed import Update
from legato.distributed.exchange import Exchange
from legato.distributed.world import World
from legato.errors import LegatoError, first_line
from legato.oom import is_out_of_memory, release_memory, retry_on_oom
from legato.progress import log
from legato.task import Batch, Phase, Task
from legato.trace.events import Cause
from legato.trace.recorder import Recorder
from legato.training.acceleration import Accelerator
from legato.training.average import TRAINED, Average
from legato.training.optimizers import Optimizer, OptimizerSettings
from legato.training.precision import Precision

LAG = 2  # updates that the host runs ahead of the outcomes it has read
OUT_OF_MEMORY, STOP, FLAGS = 0, 1, 2  # positions in the notes; the loss terms follow the flags


@dataclass(frozen=True)
class Outcome:
    """What came of an update. It is the same on every rank."""

    step: int  # updates done, this one included
    audio: float  # real seconds, over all ranks
    rate: float
    terms: dict[str, float]
    norm: float  # of the gradient, before clipping
    skipped: bool
    out_of_memory: bool
    stop: bool


class Awaited(Protocol):
    def read(self) -> Outcome: ...


class Pending:
    """An outcome on its way from the device. Reading it a few steps later waits for nothing."""

    def __init__(self, step: int, audio: float, rate: float, names: list[str], numbers: Tensor) -> None:
        self._known, self._names = (step, audio, rate), names
        self._numbers = numbers.to("cpu", non_blocking=True) if numbers.is_cuda else numbers
        self._arrived = torch.cuda.current_stream().record_event() if numbers.is_cuda else None

    def read(self) -> Outcome:
        if self._arrived is not None:
            self._arrived.synchronize()
        norm, skipped, out_of_memory, stop, *terms = self._numbers.tolist()
        named = dict(zip(self._names, terms, strict=True))
        return Outcome(*self._known, named, norm, bool(skipped), bool(out_of_memory), bool(stop))


class Part:
    """A phase with its exchange and its optimizer."""

    def __init__(
        self, phase: Phase, terms: list[str], settings: OptimizerSettings, ranks: int, half: bool
    ) -> None:
        self.name, self.parameters = phase.name, [p for p in phase.parameters if p.requires_grad]
        self.terms = list(terms if phase.terms is None else phase.terms)
        if not self.parameters:
            raise LegatoError(f"The task's phase {self.name!r} has no parameters to train.")
        if not self.terms or set(self.terms) - set(terms):
            raise LegatoError(f"Phase {self.name!r} has the terms {self.terms}, but `counts` names {terms}.")
        try:
            settings = OptimizerSettings(**settings.model_dump() | dict(phase.optimizer))
        except ValidationError as error:
            raise LegatoError(f"The optimizer of phase {self.name!r} is wrong: {error}") from error
        self.exchange = Exchange(self.parameters, ranks, FLAGS + len(self.terms), half)
        self.optimizer = Optimizer(self.parameters, self.exchange.gradients, settings)


class Updater:
    def __init__(
        self,
        task: Task,
        terms: list[str],
        settings: OptimizerSettings,
        precision: Precision,
        world: World,
        seed: int,
        half: bool = False,
    ) -> None:
        self.task, self.precision, self._world, self._seed = task, precision, world, seed
        self._parts = [Part(phase, terms, settings, world.ranks, half) for phase in task.phases()]
        self.mode, self.lag = "half" if half else "exact", LAG
        self.accelerator = Accelerator()
        self.average: Average | None = None
        self._trained: Tensor | None = None  # from a checkpoint whose weights are an average
        self.stopping = False  # all ranks have agreed to stop, ahead of the outcomes
        self.gradient_bytes = sum(w.nbytes for part in self._parts for w in part.parameters) / (1 + half)
        self._names = [name for part in self._parts for name in part.terms]
        if len(set(self._names)) < len(self._names):
            raise LegatoError(f"Each loss term belongs to one phase, but the phases have {self._names}.")
        saved = task.state_dict()
        self._buffers = [name for name, _ in task.named_buffers() if name in saved]
        task.zero_grad()
        # Set when a rank runs out of memory. Updates that the host has queued meanwhile then change nothing.
        self._halted = torch.zeros((), dtype=torch.bool, device=world.device)
        self._ran_out = False  # on this rank, so the host knows it ahead of the outcomes

    def keep_average(self, decay: float | None) -> None:
        """Call once the weights are restored."""
        if decay is not None:
            self.average = Average([weight for part in self._parts for weight in part.parameters], decay)
            if self._trained is not None:
                self.average.other.copy_(self._trained)
                self.average.swap()
        self._trained = None

    def published(self) -> AbstractContextManager[None]:
        """Within it, the task has the weights that are scored and saved."""
        if self.average is None:
            return nullcontext()
        return self.average.swapped_in()

    def go_on(self) -> None:
        """Call before redoing an update that ran out of memory."""
        self._halted.zero_()
        self._ran_out = False
        self._free_memory()

    def _free_memory(self) -> None:
        self.accelerator.forget_graphs()
        release_memory()

    def without_gradient(self) -> list[str]:
        idle = {id(part.parameters[member]) for part in self._parts for member in part.exchange.unreached}
        return [name for name, weight in self.task.named_parameters() if id(weight) in idle]

    @property
    def exchange_began(self) -> float | None:
        return self._parts[0].exchange.began

    def state(self) -> dict[str, Tensor]:
        """Everything but the weights that a resumed run needs, as live tensors."""
        state = {f"precision.{name}": tensor for name, tensor in self.precision.state().items()}
        for part in self._parts:
            state |= {
                f"optimizer.{part.name}.{name}": tensor for name, tensor in part.optimizer.state().items()
            }
        return state

    def replicated(self) -> list[Tensor]:
        """What is the same on every rank once they have settled."""
        return [*self.task.parameters(), *self.state().values()]

    def settle(self) -> None:
        """Afterwards all ranks have the same weights, and every outcome can be read. Here they always do."""

    def state_to_save(self) -> dict[str, Tensor]:
        """Every rank calls this, and the leader's result is saved."""
        return self.state()

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self._trained = saved.get(TRAINED)
        if "outer.ranks" in saved:
            log.warning("The checkpoint is from local mode. The run goes on with its first rank's optimizer.")
        for name, tensor in self.state().items():
            # A run that moves to a GPU without bf16 has no loss scale yet.
            if name in saved or not name.startswith("precision."):
                tensor.copy_(saved[name])

    def buffers(self) -> list[Tensor]:
        """Those that training may change, such as running statistics."""
        return [self.task.get_buffer(name) for name in self._buffers]

    def close(self) -> None:
        self.accelerator.forget_graphs()
        for part in self._parts:
            part.exchange.close()

    def __call__(self, update: Update, factor: float, recorder: Recorder, stop: bool = False) -> Awaited:
        """Train on `update` at `factor` times the peak rate. `stop` asks every rank to end the run."""
        recorder.enter(Cause.FORWARD)
        self._seed_dropout(update.step)
        counts = self.task.counts(update.sizes)
        before = retry_on_oom(lambda: [tensor.clone() for tensor in self._exposed()])
        trouble = self._halted.clone()
        norms = []
        for part in self._parts:
            part.exchange.notes.zero_()[STOP].fill_(stop)
            self._accumulate(part, update, counts, recorder)
            if self._world.ranks > 1:  # alone, a rank only collects its gradients, and waits for nobody
                recorder.enter(Cause.EXCHANGE)
            part.exchange.finish()
            recorder.enter(Cause.OPTIMIZER)
            norm, trouble = self._step(part, update.step, factor, trouble)
            norms.append(norm)
        for tensor, old in zip(self._exposed(), before, strict=True):
            tensor.copy_(retry_on_oom(partial(old.where, trouble, tensor)))
        if self.average is not None:
            self.average.update(update.step, trouble)
        self.precision.adapt(trouble & ~self._halted)
        return self._report(update, factor, torch.stack(norms).norm(), trouble)

    def _exposed(self) -> list[Tensor]:
        """What changes before all trouble is known, and may have to be put back: buffers and early phases."""
        tensors = self.buffers()
        for part in self._parts[:-1]:
            tensors += [*(weight.detach() for weight in part.parameters), *part.optimizer.state().values()]
        return tensors

    def _seed_dropout(self, step: int) -> None:
        """With draws that depend on the step alone, a checkpoint needs no generator state."""
        seed = int(draws.keys(np.array([self._world.rank]), self._seed, step)[0])
        torch.default_generator.manual_seed(seed)
        if self._world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _accumulate(
        self, part: Part, update: Update, counts: Mapping[str, float], recorder: Recorder
    ) -> None:
        """Add up this rank's gradients, or tell all ranks that it is out of memory."""
        self._ran_out = self._ran_out or not self._try_passes(part, update, counts, recorder)
        if self._ran_out:
            part.exchange.notes[OUT_OF_MEMORY].fill_(1)

    def _try_passes(
        self, part: Part, update: Update, counts: Mapping[str, float], recorder: Recorder
    ) -> bool:
        """Run each micro-batch forward and backward. False if this rank ran out of memory."""
        try:
            recorder.enter(Cause.FORWARD)
            part.exchange.begin()
            for number, batch in enumerate(update, 1):
                with self.accelerator.on(batch):
                    self._pass(part, batch, counts, recorder, last=number == len(update))
                if number < len(update):
                    recorder.enter(Cause.FORWARD)
            return True
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not isinstance(error, torch.OutOfMemoryError | MemoryError):
                log.error(f"This error is taken as a shortage of memory: {first_line(error)}")
        self._free_memory()
        return False

    def _pass(
        self, part: Part, batch: Batch, counts: Mapping[str, float], recorder: Recorder, last: bool
    ) -> None:
        terms = self._terms(part, batch, counts)
        part.exchange.notes[FLAGS:].add_(terms.detach())
        recorder.enter(Cause.BACKWARD)
        if last:
            part.exchange.arm()
        if terms.requires_grad:
            # Other phases' parameters may be in the graph, and must get no gradient from this one.
            inputs = [one for one in part.parameters if one.requires_grad] if len(self._parts) > 1 else None
            (terms.sum() * self.precision.scale).backward(inputs=inputs)

    def _terms(self, part: Part, batch: Batch, counts: Mapping[str, float]) -> Tensor:
        """This batch's share of each of the update's mean loss terms."""
        with self.precision.autocast():
            loss = self.task(replace(batch, phase=part.name))
        if (
            not isinstance(loss, Mapping)
            or set(loss) != set(part.terms)
            or not all(isinstance(term, Tensor) and not term.ndim for term in loss.values())
        ):
            found = (
                {k: tuple(t.shape) if isinstance(t, Tensor) else t for k, t in loss.items()}
                if isinstance(loss, Mapping)
                else type(loss)
            )
            raise LegatoError(
                f"The task's forward must return a Loss with one scalar tensor for each of {part.terms}, "
                f"the terms that its `counts` and `phases` name. It returned these shapes: {found}."
            )
        dtype = part.exchange.notes.dtype
        return torch.stack([loss[name].to(dtype) / float(counts[name] or 1) for name in part.terms])

    def _step(self, part: Part, step: int, factor: float, trouble: Tensor) -> tuple[Tensor, Tensor]:
        notes, scale = part.exchange.notes, self.precision.scale
        norm = part.exchange.norm().float() / scale
        self._halted |= notes[OUT_OF_MEMORY] > 0
        trouble = trouble | ~torch.isfinite(norm + notes.sum()) | self._halted
        clip = part.optimizer.settings.clip
        divisor = scale if clip is None else scale * (norm / clip).clamp(min=1)
        part.optimizer.step(factor, divisor, trouble.float(), step)
        return norm, trouble

    def _report(self, update: Update, factor: float, norm: Tensor, trouble: Tensor) -> Awaited:
        notes = [part.exchange.notes for part in self._parts]
        flags = torch.stack([note[:FLAGS] for note in notes]).sum(0)
        numbers = torch.cat([norm[None], trouble[None].float(), flags, *(note[FLAGS:] for note in notes)])
        audio = float(update.sizes.samples.sum()) / self.task.sample_rate
        rate = factor * self._parts[0].optimizer.settings.rate
        return self._deliver((update.step + 1, audio, rate), numbers)

    def _deliver(self, known: tuple[int, float, float], numbers: Tensor) -> Awaited:
        return Pending(*known, self._names, numbers)
