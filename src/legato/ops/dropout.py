"""Dropout that is cheap on every device."""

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
    return values * _cpu_mask(values, rate)


def _cpu_mask(values: Tensor, rate: float) -> Tensor:
    dropped = min(round(rate * 2**16), 2**16 - 1)
    draws = (_opaque_draws if torch.compiler.is_compiling() else _draws)(values.detach())
    return draws.ge_(dropped - 2**15).to(values.dtype).mul_(2**16 / (2**16 - dropped))


def _draws(like: Tensor) -> Tensor:
    """PyTorch's CPU dropout draws one number per value, on one thread. Here each draw serves four."""
    words = torch.empty(-(-like.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.int16)[: like.numel()].view(like.shape)


# The compiler cannot trace those draws, and its own are slower.
_opaque_draws = torch.library.custom_op(
    "legato::draws", _draws, mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
_opaque_draws.register_fake(lambda like: like.new_empty(like.shape, dtype=torch.int16))
