"""Masks that tell real frames from padding."""

import torch
from torch import Tensor


def valid(lengths: Tensor, longest: int) -> Tensor:
    """(clips, longest), true before each clip's end."""
    return torch.arange(longest, device=lengths.device) < lengths[:, None]


def round_length(length: int) -> int:
    """The next of 16 lengths per octave. Convolutions and products build a kernel for every new shape."""
    grain = 1 << max(0, length.bit_length() - 5)
    return -(-length // grain) * grain
