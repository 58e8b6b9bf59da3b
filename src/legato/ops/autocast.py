"""Parts of a model that stay in 32 bits."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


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
