"""Sums gradients over the ranks, overlapped with the backward pass.

Buckets are sent in one fixed order, and `finish` sends whichever are left. So a rank with no clips, an
unused layer or a failure halfway through backward issues the same collectives as every other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from legato.errors import LegatoError

BUCKET_BYTES = 16 * 2**20
ALIGNMENT = 16  # values; CUDA's fused kernels read whole vectors only from aligned tensors


@dataclass
class _Bucket:
    members: range  # of parameters
    flat: Tensor
    missing: int = 0


class Exchange:
    """After `finish`, `gradients` and `notes` hold sums over all ranks. Notes ride with the last bucket."""

    def __init__(self, parameters: Sequence[nn.Parameter], ranks: int, notes: int) -> None:
        self._parameters, self._ranks = list(parameters), ranks
        # The notes come first in memory, beside the first layers, whose gradients come last.
        sizes = notes, *(parameter.numel() for parameter in parameters)
        edges = list(accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes))
        self._flat = parameters[0].new_zeros(edges[-1])
        self.notes = self._flat[:notes]
        self.gradients = [
            self._flat.as_strided(parameter.shape, parameter.stride(), edge)
            for parameter, edge in zip(parameters, edges, strict=False)
        ]
        self._buckets = self._cut(edges)
        self._armed, self._sent = False, 0
        self._in_flight: list[Any] = []
        self._hooks = [
            self._parameters[member].register_post_accumulate_grad_hook(partial(self._arrived, bucket))
            for bucket in self._buckets[:-1]
            for member in bucket.members
        ]

    def _cut(self, edges: list[int]) -> list[_Bucket]:
        buckets, stop = [], len(self._parameters)
        most = BUCKET_BYTES // self._flat.element_size()
        for start in range(stop - 1, 0, -1) if self._ranks > 1 else ():
            if edges[stop] - edges[start] >= most:
                buckets.append(_Bucket(range(start, stop), self._flat[edges[start] : edges[stop]]))
                stop = start
        return [*buckets, _Bucket(range(stop), self._flat[: edges[stop]])]

    def arm(self) -> None:
        """Call before the update's last backward pass: from now on, buckets leave as they fill."""
        self._armed = True
        for bucket in self._buckets:
            bucket.missing = len(bucket.members)

    def finish(self) -> None:
        self._armed = False
        while self._sent < len(self._buckets):
            self._send()
        for work in self._in_flight:
            work.wait()  # on a GPU this orders the streams; the host goes on
        self._in_flight, self._sent = [], 0

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _arrived(self, bucket: _Bucket, _: Tensor) -> None:
        if not self._armed:
            return
        bucket.missing -= 1
        if bucket.missing < 0:
            raise LegatoError(
                "A parameter got its gradient twice in one backward pass. "
                "If the task uses activation checkpointing, pass use_reentrant=False."
            )
        while self._buckets[self._sent].missing == 0:
            self._send()

    @torch.no_grad()
    def _send(self) -> None:
        bucket = self._buckets[self._sent]
        places, found = [], []
        for member in bucket.members:
            parameter = self._parameters[member]
            if parameter.grad is None:
                self.gradients[member].zero_()
            else:
                places.append(self.gradients[member])
                found.append(parameter.grad.to_dense())
                parameter.grad = None
        if places:
            torch._foreach_copy_(places, found)
        if self._ranks > 1:
            self._in_flight.append(dist.all_reduce(bucket.flat, async_op=True))
        self._sent += 1
