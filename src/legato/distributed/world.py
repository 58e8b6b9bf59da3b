"""This process's place among the ranks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from legato.distributed.devices import device_for

T = TypeVar("T")

PATIENCE = timedelta(days=2)  # on the host, ranks may be waiting for one of them to pack a large corpus


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    ranks: int = 1
    local_ranks: int = 1  # on this machine
    host_group: Any = None  # Gloo, for Python objects and long waits; tensors use the default group

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.ranks == 1:
            return [value]
        values: list[Any] = [None] * self.ranks
        dist.all_gather_object(values, value, self.host_group)
        return values

    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        if self.ranks > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """The other ranks enter once the leader has left, and find on disk what it made."""
        if not self.leads:
            self.gather(None)
        yield
        if self.leads:
            self.gather(None)


def launched_from_outside() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


@contextmanager
def join(rank: int, ranks: int, local_rank: int, local_ranks: int, address: str) -> Iterator[World]:
    device = device_for(local_rank, local_ranks)
    if ranks == 1:
        yield World(device)
        return
    gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if gpu else "gloo", address, rank=rank, world_size=ranks, device_id=device if gpu else None
    )
    yield World(device, rank, ranks, local_ranks, dist.new_group(backend="gloo", timeout=PATIENCE))
    # Not after a failure: a tidy shutdown would wait for ranks that are themselves waiting for this one.
    dist.destroy_process_group()


def join_from_environment() -> AbstractContextManager[World]:
    """Join the ranks that torchrun started."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    return join(rank, ranks, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)), "env://")
