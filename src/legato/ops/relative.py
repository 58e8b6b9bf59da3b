"""Self-attention scored by content and by distance, as in Transformer-XL."""

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

from legato.ops.gate import Gate, examples, with_gradients
from legato.ops.padding import valid

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def choose(frames: Tensor, longest: int, dtype: torch.dtype, heads: int, size: int) -> tuple[Attend, Tensor]:
    """The attention for this device, and the last argument for it. All blocks share both."""
    frames = frames.clamp(min=1)  # a row that only fills the batch must stay finite
    if GATE.opens(frames.device, dtype, heads, size):
        import_module("legato.ops.kernels.attention")
        return _fused, frames
    return attend_by_distance, valid(frames, longest).to(dtype).log()[..., None]


def _fused(projected: Tensor, biases: Tensor, table: Tensor, frames: Tensor) -> Tensor:
    return torch.ops.legato.relative_attention(projected, biases, table, frames)[0]


def attend_by_distance(projected: Tensor, biases: Tensor, table: Tensor, padding: Tensor) -> Tensor:
    """(clips, T, 3, heads, size) queries, keys and values to (clips, T, width).

    `biases` are (2, width), for content and for distance. `table` is (2 T, width), for the distances from
    T - 1 down to -T. `padding` is (clips, T, 1): 0 for a real key, and minus infinity for the others.
    """
    clips, frames, _, heads, size = projected.shape
    # Heads lead, so that all clips share one product with the distances.
    query, key, value = projected.permute(2, 3, 0, 1, 4).contiguous()
    for_content, for_distance = (query + biases.view(2, heads, 1, 1, size).to(query.dtype)) * size**-0.5
    by_distance = torch.bmm(for_distance.flatten(1, 2), table.view(-1, heads, size).permute(1, 2, 0))
    scores = (for_content @ key.mT).add_(_by_key(by_distance.unflatten(1, (clips, frames)))).add_(padding.mT)
    mixed = scores.softmax(3, dtype=scores.dtype) @ value
    return mixed.permute(1, 2, 0, 3).reshape(clips, frames, heads * size)


def _by_key(scores: Tensor) -> Tensor:
    """Scores by (..., query, distance), viewed by (..., query, key)."""
    frames = scores.shape[-2]
    if torch.compiler.is_exporting():  # ONNX has no strides
        position = torch.arange(frames, device=scores.device)
        return scores.gather(-1, (position - position[:, None] + frames - 1).expand(*scores.shape[:-1], -1))
    if torch.compiler.is_compiling():  # it fuses these slices, and would scatter the gradient of the strides
        flat = scores.flatten(-2)[..., frames - 1 : 2 * frames * frames - 1]
        return flat.unflatten(-1, (frames, 2 * frames - 1))[..., :frames]
    return scores.as_strided(
        (*scores.shape[:-1], frames), (*scores.stride()[:-2], 2 * frames - 1, 1), frames - 1
    )


def sinusoids(frames: int, width: int, device: torch.device) -> Tensor:
    distance = torch.arange(frames - 1, -frames - 1, -1, device=device)
    angles = distance[:, None] * 10_000 ** (-torch.arange(0, width, 2, device=device) / width)
    return torch.cat([angles.sin(), angles.cos()], 1)


def _trial(device: torch.device, dtype: torch.dtype, heads: int, size: int) -> list[Tensor]:
    longest, frames = 75, torch.tensor([75, 33], device=device)
    projected, table = examples(device, dtype, (2, longest, 3, heads, size), (2 * longest, heads * size))
    inputs = projected, examples(device, torch.float32, (2, heads * size))[0], table
    attend, last = choose(frames, longest, dtype, heads, size)
    return with_gradients(attend(*inputs, last), inputs)


GATE = Gate("attention", _trial, multiplies=True)
