"""What Legato sets in its process while it trains: allocators, attention's backend, compilers' caches."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from legato.distributed.world import World
from legato.files import cache_folder
from legato.machine import keep_freed_memory, trimmed_heap
from legato.ops.attention import without_cudnn_attention

RESERVE = 0.05  # of a GPU's memory, for what allocates outside PyTorch: cuFFT, cuBLAS, Triton and NCCL
KERNEL_CACHES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}

# PyTorch sets those variables itself when it first needs the folders, so the user's choice is read early.
_CHOSEN_CACHES = {name: os.environ.get(name) for name in KERNEL_CACHES}


@contextmanager
def tuned_for_training(world: World) -> Iterator[None]:
    keep_freed_memory()
    with ExitStack() as held:
        held.enter_context(_own_kernel_caches(world))
        held.enter_context(without_cudnn_attention())
        if world.device.type == "cuda":
            _let_segments_grow()
            held.enter_context(_memory_reserve(world.device))
        else:
            held.enter_context(trimmed_heap())
        yield


@contextmanager
def _own_kernel_caches(world: World) -> Iterator[None]:
    """Give each rank its own folders for compiled kernels, by default in Legato's cache.

    Ranks build the same kernels at the same step, and on NFS they would replace each other's open files.
    Inductor's own place is the temporary folder, which a cluster wipes after each job.
    """
    before = {name: os.environ.get(name) for name in KERNEL_CACHES}
    for name, compiler in KERNEL_CACHES.items():
        chosen = _CHOSEN_CACHES[name]
        folder = Path(chosen) if chosen else cache_folder() / "compiled" / compiler
        os.environ[name] = str(folder if chosen and world.ranks == 1 else folder / f"rank-{world.rank}")
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _let_segments_grow() -> None:
    """Batches of many shapes fragment fixed segments, until the allocator stops to free them all."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


@contextmanager
def _memory_reserve(device: torch.device) -> Iterator[None]:
    """Stop PyTorch's cache short of a full card, so that the other libraries still find room."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.memory_reserved(device) + max(free - RESERVE * total, free / 2)
    before = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(min(before, allowed / total), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)
