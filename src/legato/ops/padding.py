"""Masks that tell real frames from padding."""

import torch
from torch import Tensor


def valid(lengths: Tensor, longest: int) -> Tensor:
    """(clips, longest), true before each clip's end."""
    return torch.arange(longest, device=lengths.device) < lengths[:, None]
