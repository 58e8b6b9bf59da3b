"""Times what a rank spends on the other ranks, and counts the bytes by what they are for."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..trace.events import Cause
from ..trace.writer import add
from . import tensors
from .entry import is_compiling
from .guard import FAILED, guarded, patch, watched
from .rank import End, Rank

SUMS = "all_reduce", "reduce", "broadcast"
SHARDS = (
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "reduce_scatter_single",
    "all_to_all_single",
)
PIPES = "send", "recv"
WAITS = "barrier", "all_gather_object", "broadcast_object_list", "gather_object", "gather", "scatter"

_sending = threading.local()


def attach(joined: Callable[[], object], rank: Callable[[], Rank | None]) -> None:
    def replace(name: str, begin: Callable[..., Any]) -> None:
        wrapper = watched(getattr(dist, name), begin, _unless_traced)
        for module in dist, dist.distributed_c10d:
            setattr(module, name, wrapper)

    replace("init_process_group", lambda *_, **__: lambda result: result is FAILED or joined())
    for name in (*SUMS, *SHARDS, *PIPES, *WAITS):
        if hasattr(dist, name):
            replace(name, partial(_collective, rank, name))
    patch(torch._C._distributed_c10d.Work, "wait", partial(_collective, rank, "wait"), _unless_traced)
    patch(DistributedDataParallel, "_post_forward", partial(_ddp_forward, rank), _unless_traced)
    _watch_hooks(rank)


def _unless_traced(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return None if is_compiling() else guarded(function, *arguments, **keywords)


def _collective(
    find: Callable[[], Rank | None], name: str, /, *arguments: Any, **keywords: Any
) -> End | None:
    rank = find()
    if rank is None or not rank.listens():
        return None
    if name in (*WAITS, "wait", "hook"):
        return _span(rank, name)
    if getattr(_sending, "now", False):  # an old name calls the new one, and a function mode calls it again
        return None
    size = max((t.numel() * t.element_size() for t in tensors.within([arguments, keywords])), default=0)
    activations = name in PIPES or (name == "all_reduce" and rank.cause is Cause.FORWARD)
    purpose = "activations" if activations else "sums" if name in SUMS else "shards"
    add(rank.facts, {"traffic": {purpose: size}})
    leave = _span(rank, name)
    _sending.now = True

    def end(result: Any) -> None:
        _sending.now = False
        if leave is not None:
            leave(result)

    return end


def _span(rank: Rank, name: str) -> End | None:
    """Count the call's time as exchange, if the script's own computing waits for it."""
    ours = threading.get_ident() == rank.thread or (rank.cause is Cause.BACKWARD and name != "wait")
    if not ours or str(rank.cause) in (Cause.EXCHANGE, Cause.DATA):
        return None
    if rank.on_side_stream():  # as under FSDP, where the transfer hides behind the computing
        return None
    return rank.inside(Cause.EXCHANGE)


def _ddp_forward(find: Callable[[], Rank | None], model: Any, *_: Any) -> None:
    """Only a forward pass through the wrapper makes DistributedDataParallel exchange the gradients."""
    if (rank := find()) is not None and torch.is_grad_enabled() and model.require_backward_grad_sync:
        add(rank.facts, {"traffic": {"ddp": 1}})


def _watch_hooks(rank: Callable[[], Rank | None]) -> None:
    """A communication hook that blocks would otherwise pass for computing."""
    register = DistributedDataParallel.register_comm_hook

    @wraps(register)
    def register_watched(model: Any, state: Any, hook: Any) -> None:
        register(model, state, watched(hook, partial(_collective, rank, "hook")) if callable(hook) else hook)

    DistributedDataParallel.register_comm_hook = register_watched  # type: ignore[method-assign, assignment]


def mark_end_of_computing(rank: Rank, loss: Any) -> None:
    """DDP and FSDP wait for their exchange in a callback at the end of backward. This one precedes it."""
    node = getattr(loss, "grad_fn", None)
    if node is None:
        return

    def queue(_: Any) -> None:
        handle.remove()
        torch.autograd.Variable._execution_engine.queue_callback(lambda: guarded(rank.enter, Cause.EXCHANGE))

    handle = node.register_prehook(queue)
