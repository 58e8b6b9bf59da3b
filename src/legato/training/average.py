"""An exponential average of the weights, which validation scores and checkpoints publish."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from legato.oom import retry_on_oom

TRAINED = "trained"  # in a checkpoint, whose weights are then the average


class Average:
    def __init__(self, weights: Sequence[Tensor], decay: float) -> None:
        self._weights, self._decay = [weight.detach() for weight in weights], decay
        self.other = self._flat()  # the average; while that is swapped in, the trained weights

    def _flat(self) -> Tensor:
        return retry_on_oom(lambda: torch.cat([weight.reshape(-1) for weight in self._weights]))

    def update(self, step: int, skip: Tensor) -> None:
        """Early on it forgets faster, or the random start would linger."""
        share = 1 - min(self._decay, (1 + step) / (10 + step))
        self.other.lerp_(self._flat(), (~skip).to(self.other.dtype) * share)

    def swap(self) -> None:
        held = self._flat()
        torch._foreach_copy_(
            self._weights, list(torch._utils._unflatten_dense_tensors(self.other, self._weights))
        )
        self.other.copy_(held)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()
