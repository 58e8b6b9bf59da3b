"""Mixed precision: parts of a model that stay in 32 bits, and weights that leave them together."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn


def full_precision(values: Tensor) -> AbstractContextManager[Any]:
    """Switches autocast off: sixteen bits cannot hold the range of a spectrum, for one."""
    device = "cuda" if values.is_cuda else "cpu"
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def compute_type(values: Tensor) -> torch.dtype:
    """What a product with `values` runs in."""
    device = "cuda" if values.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else values.dtype


def full_precision_on_cpu(values: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if values.is_cuda else full_precision(values)


def cast_together(block: nn.Module, values: Tensor) -> AbstractContextManager[Any]:
    """Within it, the block's products find their weights in the type that they run in.

    Autocast would launch a kernel for each weight, and another for its gradient. Here a block launches two.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return nullcontext()
    dtype = compute_type(values)
    places = [
        (layer, name, weight)
        for layer in block.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        for name, weight in layer._parameters.items()
        if weight is not None and weight.requires_grad and weight.dtype != dtype
    ]
    return _shadowing(places, dtype) if places else nullcontext()


@contextmanager
def _shadowing(places: Sequence[tuple[nn.Module, str, Tensor]], dtype: torch.dtype) -> Iterator[None]:
    """A module looks among its parameters only for a name that it lacks itself."""
    for (layer, name, _), cast in zip(places, _Cast.apply(dtype, *(x[2] for x in places)), strict=True):
        vars(layer)[name] = cast
    try:
        yield
    finally:
        for layer, name, _ in places:
            del vars(layer)[name]


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = weights[0].dtype
        return _copies(weights, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_copies(gradients, ctx.dtype)


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(sizes), dtype=dtype).split(sizes)
    copies = [
        piece if like.ndim == 1 else piece.view(like.shape) for piece, like in zip(flat, tensors, strict=True)
    ]
    torch._foreach_copy_(copies, list(tensors))
    return tuple(copies)
