"""Self-attention scored by content and by distance, as in Transformer-XL."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from legato.ops.gate import WORKLOAD_CLIPS, WORKLOAD_FRAMES, Gate, examples, with_gradients
from legato.ops.padding import valid

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def choose(frames: Tensor, longest: int, dtype: torch.dtype, heads: int, size: int) -> tuple[Attend, Tensor]:
    """The attention for this device, and the last argument for it. All blocks share both."""
    frames = frames.clamp(min=1)  # a row that only fills the batch must stay finite
    if GATE.opens(frames.device, dtype, heads, size):
        import_module("legato.ops.kernels.attention")
        return _fused, frames
    return attend_by_distance, valid(frames, longest).to(dtype).log().repeat(heads, 1)[..., None]


def _fused(projected: Tensor, biases: Tensor, table: Tensor, frames: Tensor) -> Tensor:
    return torch.ops.legato.relative_attention(projected, biases, table, frames)[0].flatten(0, 1)


def attend_by_distance(projected: Tensor, biases: Tensor, table: Tensor, padding: Tensor) -> Tensor:
    """(clips, T, 3, heads, size) queries, keys and values to (clips T, width).

    `biases` are (2, width), for content and for distance. `table` is (2 T, width), for the distances from
    T - 1 down to -T. `padding` is (heads clips, T, 1): 0 for a real key, minus infinity for others.
    """
    clips, frames, _, heads, size = projected.shape
    # Heads lead, so that all clips share one product with the distances.
    # No size is left to be inferred: the compiler would divide for it in its innermost loops.
    by_head, by_clip = (heads, clips * frames, size), (heads * clips, frames, size)
    query, key, value = projected.permute(2, 3, 0, 1, 4).contiguous().view(3, *by_clip)
    biased = (query.view(by_head) + biases.view(2, heads, 1, size).to(query.dtype)) * size**-0.5
    for_content, for_distance = biased
    by_distance = torch.bmm(for_distance, table.view(2 * frames, heads, size).permute(1, 2, 0))
    by_key = _by_key(by_distance, heads * clips, frames)
    scores = torch.bmm(for_content.view(by_clip), key.mT).add_(by_key).add_(padding.mT)
    mixed = torch.bmm(scores.softmax(2, dtype=scores.dtype), value)
    return mixed.view(by_head).transpose(0, 1).reshape(clips * frames, heads * size)


def _by_key(scores: Tensor, count: int, frames: int) -> Tensor:
    """Scores by (head, clip and query, distance), viewed by (head and clip, query, key)."""
    if torch.compiler.is_exporting():  # ONNX has no strides
        position, scores = torch.arange(frames, device=scores.device), scores.view(count, frames, 2 * frames)
        return scores.gather(2, (position - position[:, None] + frames - 1).expand(count, -1, -1))
    return (_Skew.apply if torch.compiler.is_compiling() else _skewed)(scores, count, frames)


def _skewed(scores: Tensor, count: int, frames: int) -> Tensor:
    return scores.as_strided((count, frames, frames), (2 * frames * frames, 2 * frames - 1, 1), frames - 1)


class _Skew(torch.autograd.Function):
    """The compiler cannot know that these strides never overlap, and would scatter their gradient."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, count: int, frames: int) -> Tensor:
        ctx.shape = scores.shape
        return _skewed(scores, count, frames).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        spread = gradient.new_zeros(ctx.shape)
        _skewed(spread, gradient.shape[0], gradient.shape[1]).copy_(gradient)
        return spread, None, None


def sinusoids(frames: int, width: int, device: torch.device) -> Tensor:
    distance = torch.arange(frames - 1, -frames - 1, -1, device=device)
    angles = distance[:, None] * 10_000 ** (-torch.arange(0, width, 2, device=device) / width)
    return torch.cat([angles.sin(), angles.cos()], 1)


def _problem(
    device: torch.device, dtype: torch.dtype, heads: int, size: int, lengths: list[int]
) -> Callable[[], list[Tensor]]:
    longest = max(lengths)
    frames = torch.tensor(lengths, device=device)
    shapes = (len(lengths), longest, 3, heads, size), (2 * longest, heads * size)
    projected, table = examples(device, dtype, *shapes)
    (biases,) = examples(device, torch.float32, (2, heads * size))

    def run() -> list[Tensor]:
        attend, last = choose(frames, longest, dtype, heads, size)
        return with_gradients(attend(projected, biases, table, last), [projected, biases, table])

    return run


def _trial(device: torch.device, dtype: torch.dtype, heads: int, size: int) -> list[Tensor]:
    return _problem(device, dtype, heads, size, [75, 33])()


def _workload(device: torch.device, dtype: torch.dtype, heads: int, size: int) -> Callable[[], object]:
    return _problem(device, dtype, heads, size, [WORKLOAD_FRAMES] * WORKLOAD_CLIPS)


GATE = Gate("attention", _trial, _workload, multiplies=True)
