"""Looks for training that runs but is wrong. Every rank calls these at the same steps, between updates."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from legato.distributed.world import World
from legato.errors import LegatoError
from legato.progress import log, plural
from legato.task import Batch, Recogniser, Task
from legato.training.update import Updater

NAMED = 5


def listed(names: list[str]) -> str:
    return ", ".join(names[:NAMED]) + (f" and {len(names) - NAMED:,} more" if len(names) > NAMED else "")


def compare_weights(task: Task, world: World, step: int) -> None:
    """Ranks apply the same sums to the same weights, so they agree to the bit, or something is broken."""
    if world.ranks == 1:
        return
    names, weights = zip(*task.named_parameters(), strict=True)
    words = (
        w.detach().contiguous().view(-1).view(torch.int32 if w.element_size() > 2 else torch.int16)
        for w in weights
    )
    first, *others = world.gather(torch.stack([part.sum() for part in words]).tolist())
    for rank, sums in enumerate(others, 1):
        if differing := [
            name for name, ours, theirs in zip(names, first, sums, strict=True) if ours != theirs
        ]:
            raise LegatoError(
                f"At step {step}, rank {rank}'s weights differ from rank 0's: {listed(differing)}. "
                "Either the task changes its weights itself, or hardware is faulty. This step is not saved."
            )


def warn_of_idle_parameters(updater: Updater, world: World, step: int) -> None:
    idle = set.intersection(*map(set, world.gather(updater.without_gradient())))
    if names := [name for name, _ in updater.task.named_parameters() if name in idle]:
        log.warning(
            f"In {plural(step, 'step')}, {plural(len(names), 'parameter')} got no gradient: {listed(names)}. "
            "If they are meant to learn, they are not connected to the loss."
        )


def warn_of_blanks(task: Task, batches: Iterable[Batch], world: World, step: int) -> None:
    if isinstance(task, Recogniser):
        with evaluating(task), torch.no_grad():
            spoke = any(text for batch in batches for text in task.recognise(batch.audio, batch.lengths))
        if not any(world.gather(spoke)):
            log.warning(
                f"At step {step} the model still emits only blanks. Unless that ends soon, try a longer "
                "schedule.warmup or a lower optimizer.rate, and check that the texts belong to their audio."
            )


@contextmanager
def evaluating(task: nn.Module) -> Iterator[None]:
    """Afterwards each layer has the mode it had: a frozen one may have been in eval mode all along."""
    modes = [(module, module.training) for module in task.modules()]
    task.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def find_non_finite(updater: Updater, clips: Iterable[Batch], world: World) -> tuple[list[str], str | None]:
    """Try a skipped update's clips again, one in each batch: which fail alone, and in which layer first."""
    before = [buffer.clone() for buffer in updater.buffers()]
    found = [(batch.ids[0], layer) for batch in clips if (layer := _first_layer(updater, batch))]
    for buffer, old in zip(updater.buffers(), before, strict=True):
        buffer.copy_(old)
    everyone = [pair for pairs in world.gather(found) for pair in pairs]
    return [name for name, _ in everyone], everyone[0][1] if everyone else None


def _first_layer(updater: Updater, batch: Batch) -> str | None:
    task, layers = updater.task, list[str]()

    def watch(name: str) -> Any:
        return lambda _module, _inputs, output: (
            layers.append(name) if not layers and _spoilt(output) else None
        )

    with ExitStack() as hooks:
        for name, module in list(task.named_modules())[1:]:
            hooks.enter_context(module.register_forward_hook(watch(name)))
        for phase in task.phases():
            with updater.precision.autocast():
                loss = torch.stack(list(task(replace(batch, phase=phase.name)).values())).sum()
            if _spoilt(loss):
                return f"the output of {layers[0]}" if layers else "the loss, after the last layer"
            if loss.requires_grad and (name := _first_gradient(task, loss)):
                return f"the gradient of {name}"
    return None


def _first_gradient(task: Task, loss: Tensor) -> str:
    """Backward runs from the last layer, so the last one that is spoilt is nearest to the cause."""
    trained = {name: weight for name, weight in task.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
    return next(
        (
            name
            for name, gradient in reversed(list(zip(trained, gradients, strict=True)))
            if _spoilt(gradient)
        ),
        "",
    )


def _spoilt(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_spoilt, value))
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and not bool(value.to_dense().isfinite().all())
    )
