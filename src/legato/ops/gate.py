"""Decides between a Triton kernel and its plain twin. A kernel is trusted only after matching the twin."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from legato.progress import log

TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # of a result's norm

Trial = Callable[..., Sequence[Tensor]]


class Gate:
    """`trial(device, dtype, *sizes)` runs the operation on a small fixed problem, gradients included."""

    forced: bool | None = None  # the answer of every gate, while a comparison runs

    def __init__(self, name: str, trial: Trial, multiplies: bool = False) -> None:
        self.name, self._trial, self._multiplies = name, trial, multiplies
        self._verdicts: dict[Hashable, bool] = {}

    def opens(self, device: torch.device, dtype: torch.dtype, *sizes: Any) -> bool:
        if Gate.forced is not None:
            return Gate.forced
        if device.type != "cuda" or dtype not in TOLERANCE or torch.compiler.is_exporting():
            return False
        # Triton reaches the matrix units only in 16 bits and from Ampere on. Elsewhere cuBLAS is faster.
        if self._multiplies and (dtype == torch.float32 or torch.cuda.get_device_capability(device)[0] < 8):
            return False
        if (key := (device, dtype, *sizes)) not in self._verdicts:
            if problem := self._problem(device, dtype, *sizes):
                log.warning(f"The kernel for {self.name} is not used, so it is slower: {problem}.")
            self._verdicts[key] = not problem
        return self._verdicts[key]

    def difference(self, device: torch.device, dtype: torch.dtype, *sizes: Any) -> float:
        """The largest relative error among the kernel's results. A NaN stays one."""
        sides = []
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            for kernels in True, False:
                with forcing(kernels):
                    sides.append([part.detach().float() for part in self._trial(device, dtype, *sizes)])
        errors = [(ours - twin).norm() / twin.norm() for ours, twin in zip(*sides, strict=True)]
        return float(torch.stack(errors).max())

    def _problem(self, device: torch.device, dtype: torch.dtype, *sizes: Any) -> str:
        if find_spec("triton") is None:
            return "Triton is not installed"
        try:
            error = self.difference(device, dtype, *sizes)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton and the C compiler behind it fail in many ways
            return f"it failed to build ({last_line(failure)})"
        return "" if error <= TOLERANCE[dtype] else f"it differs from plain PyTorch by {error:.1e}"


@contextmanager
def forcing(kernels: bool) -> Iterator[None]:
    before, Gate.forced = Gate.forced, kernels
    try:
        yield
    finally:
        Gate.forced = before


def last_line(error: BaseException) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1].strip()[:200] if lines else 'no message'}"


def examples(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Inputs for a trial. They leave the run's own generators alone."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def with_gradients(result: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    weights = torch.arange(result.numel(), device=result.device).cos().view(result.shape)
    return [result, *torch.autograd.grad(result, inputs, weights.to(result.dtype))]
