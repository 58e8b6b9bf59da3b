"""Muon (Jordan et al. 2024): momentum whose singular values are all brought close to 1.

Steps are scaled to the size of AdamW's (Liu et al. 2025), so the two share one rate and weight decay.
Matrices of one shape are stacked, which makes the work a few large products however deep the model is.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from legato.oom import retry_on_oom

MOMENTUM = 0.95
ADAM_RMS = 0.2  # the usual root mean square of an AdamW step at rate 1
POLYNOMIAL = 3.4445, -4.7750, 2.0315  # of the Newton-Schulz iteration
ITERATIONS = 5


class Muon:
    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]], decay: float) -> None:
        """`pairs` are matrices and the tensors that will hold their gradients."""
        self._decay = decay
        self._pairs: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for weight, gradient in pairs:
            self._pairs[weight.shape].append((weight, gradient))
        self._means = {shape: same[0][0].new_zeros(len(same), *shape) for shape, same in self._pairs.items()}

    def state(self) -> dict[str, Tensor]:
        return {f"muon.{rows}x{columns}": mean for (rows, columns), mean in self._means.items()}

    def step(self, rate: float, divisor: Tensor, skip: Tensor) -> None:
        for shape in self._pairs:
            retry_on_oom(partial(self._step_shape, shape, rate, divisor, skip))

    def _step_shape(self, shape: torch.Size, rate: float, divisor: Tensor, skip: Tensor) -> None:
        go = 1 - skip
        weights = [weight for weight, _ in self._pairs[shape]]
        gradient = torch.stack([raw for _, raw in self._pairs[shape]]).div_(divisor)
        gradient.masked_fill_(skip.bool(), 0)
        mean = self._means[shape].lerp(gradient, (go * (1 - MOMENTUM)).to(gradient.dtype))
        change = _orthogonal(gradient.lerp_(mean, MOMENTUM)).mul_(ADAM_RMS * max(shape) ** 0.5)
        change = change.add_(torch.stack(weights), alpha=self._decay).mul_(go * rate)
        self._means[shape].copy_(mean)
        torch._foreach_sub_(weights, change.unbind())


def _orthogonal(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT  # the smaller Gram matrix gives the same result
    linear, cubic, quintic = POLYNOMIAL
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(ITERATIONS):
        gram = matrices @ matrices.mT
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, factor, matrices, beta=linear)
    return matrices
