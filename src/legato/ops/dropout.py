"""Dropout that is cheap on every device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def add_dropped(base: Tensor, branch: Tensor, rate: float, scale: float = 1.0) -> Tensor:
    """`base + scale * dropout(branch)`: the end of a residual block."""
    return torch.add(base, dropout(branch, rate), alpha=scale)


def dropout(values: Tensor, rate: float) -> Tensor:
    """Zero a share `rate` of the values and scale up the rest."""
    if not rate:
        return values
    if values.device.type != "cpu":
        return functional.dropout(values, rate)  # one fused kernel
    return values * _cpu_mask(values.numel(), values, rate).view(values.shape)


class Dropouts:
    """Those of one block, in order, on (rows, width) values. A CPU draws all their masks at once."""

    def __init__(self, rate: float, like: Tensor, rows: int, widths: Sequence[int]) -> None:
        self._rate, self._masks = rate, []
        if rate and like.device.type == "cpu":
            pieces = _cpu_mask(rows * sum(widths), like, rate).split([rows * width for width in widths])
            self._masks = [piece.view(rows, width) for piece, width in zip(pieces, widths, strict=True)]

    def __call__(self, values: Tensor) -> Tensor:
        return values * self._masks.pop(0) if self._masks else dropout(values, self._rate)

    def add(self, base: Tensor, branch: Tensor, scale: float = 1.0) -> Tensor:
        if self._masks:
            return torch.addcmul(base, branch, self._masks.pop(0), value=scale)
        return add_dropped(base, branch, self._rate, scale)


def _cpu_mask(count: int, like: Tensor, rate: float) -> Tensor:
    dropped = min(round(rate * 2**16), 2**16 - 1)
    draws = _opaque_draws(like.detach(), count) if torch.compiler.is_compiling() else _draws(like, count)
    return draws.ge_(dropped - 2**15).to(like.dtype).mul_(2**16 / (2**16 - dropped))


def _draws(like: Tensor, count: int) -> Tensor:
    """PyTorch's CPU dropout draws one number per value, on one thread. Here each draw serves four."""
    return like.new_empty(-(-count // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)[:count]


# The compiler cannot trace those draws, and its own are slower.
_opaque_draws = torch.library.custom_op(
    "legato::draws", _draws, mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
_opaque_draws.register_fake(lambda like, count: like.new_empty(count, dtype=torch.int16))
