"""Runs the parts that a network has marked as hot: compiled, and replayed as CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from legato.distributed.world import World
from legato.ops import hot
from legato.ops.gate import last_line
from legato.progress import log
from legato.settings import Settings
from legato.task import Batch
from legato.training.compiling import Compiler, keep_compiled_kernels
from legato.training.graphs import CaptureError, Segment

COMPILING_REPAYS = 1200.0  # seconds of training left; compiling takes a minute or two
COMPILING_HARMS = 1.15  # times a plain step; less may be noise
USUAL_SHAPES = 64


class SpeedSettings(Settings):
    compile: bool | Literal["auto"] = Field(
        "auto", description="auto: if twenty minutes of training are left"
    )
    graphs: bool = Field(False, description="replay the network as CUDA graphs")
    shapes: int | None = Field(
        None, ge=1, description="round batches to so many; graphs need it, and take 64"
    )

    def uses_graphs(self, task: nn.Module, world: World) -> bool:
        possible = world.device.type == "cuda" and hot.has(task, "segment")
        if self.graphs and not possible and world.leads:
            log.warning("speed.graphs is left off: it needs a GPU, and a model that marks a segment.")
        return possible and self.graphs


class Accelerator:
    def __init__(self, graphs: bool = False) -> None:
        self.compiler: Compiler | None = None
        self._stream = torch.cuda.Stream() if graphs else None
        self._segments: dict[tuple[Any, ...], Segment] = {}

    def start_compiling(self) -> None:
        keep_compiled_kernels()
        self.compiler = Compiler()
        self.forget_graphs()

    def stop_compiling(self) -> None:
        self.compiler = None
        self.forget_graphs()

    def forget_graphs(self) -> None:
        if self._segments:
            torch.cuda.synchronize()
            self._segments.clear()
            torch.cuda.empty_cache()

    def on(self, batch: Batch) -> AbstractContextManager[None]:
        """For one forward pass and its backward pass."""
        return hot.run_by(partial(self._run, batch.rows, set()))

    def _run(self, rows: int, used: set[Any], kind: str, method: Callable[..., Any], *arguments: Any) -> Any:
        if kind == "block":
            return method(*arguments) if self.compiler is None else self.compiler(method, *arguments)
        key = method, arguments[0]
        if self._stream is None or not rows or key in used or not torch.is_grad_enabled():
            return method(*arguments)
        used.add(key)  # a second replay would overwrite what the first has kept for its backward pass
        if key not in self._segments:
            self._segments[key] = Segment(arguments[0], self._stream)
        try:
            return _replay(self._segments[key], method, arguments, rows)
        except CaptureError as error:
            self._stream = None
            cause = last_line(error.__cause__ or error)
            log.warning(f"A CUDA graph could not be captured, so the run goes on without them. {cause}")
        return method(*arguments)


def _replay(segment: Segment, method: Callable[..., Any], arguments: tuple[Any, ...], rows: int) -> Any:
    """Whatever is no tensor is part of the graph's key. One tensor may come back bare."""
    constants = tuple(Tensor if isinstance(one, Tensor) else one for one in arguments)

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        supply = iter(tensors)
        result = method(*(next(supply) if one is Tensor else one for one in constants))
        return (result,) if isinstance(result, Tensor) else result

    outputs = segment(run, constants, [one for one in arguments if isinstance(one, Tensor)], rows)
    return outputs[0] if len(outputs) == 1 else outputs


@contextmanager
def quiet_collector() -> Iterator[None]:
    """A full collection visits PyTorch's million objects, and each rank would stall at another step."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
