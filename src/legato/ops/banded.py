"""Attention with relative positions in plain PyTorch, with its backward pass: the kernel's reference.

Of T queries' scores by all 2 T distances, half are never used. A chunk of C queries meets only T + C
distances, and its scores by key are a band of those: a view with skewed strides. Heads lead throughout, so
that all clips share one product with the distances.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from legato.ops.autocast import compute_type, full_precision

CHUNK = 96  # queries, on a CPU; a GPU would lose more by the launches than it gains


def banded_attention(projected: Tensor, biases: Tensor, table: Tensor, padding: Tensor) -> Tensor:
    """Takes the arguments of `relative.attend_by_distance`. The compiler sees it as one operator."""
    dtype = compute_type(projected)
    run = _opaque_forward if torch.compiler.is_compiling() else _Banded.apply
    with full_precision(projected):
        return run(projected.to(dtype), biases, table.to(dtype), padding)[0]


def _forward(
    projected: Tensor, biases: Tensor, table: Tensor, padding: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and what the backward pass needs: the parts by head, and the attention's weights."""
    result, parts, weights = _outputs(projected)
    clips, frames, _, heads, size = projected.shape
    by_head = projected.permute(2, 3, 0, 1, 4)
    scale = size**-0.5
    torch.add(scale * biases.view(2, heads, 1, 1, size), by_head[0], alpha=scale, out=parts[:2])
    parts[2:] = by_head[1:]
    for_content, _, key, value = parts.flatten(1, 2)
    distances = _by_head(table, heads)
    unseen = padding.view(heads, clips, 1, frames)
    for rows, span in _chunks(weights):
        by_distance = torch.bmm(parts[1, :, :, rows].flatten(1, 2), distances[:, span].mT)
        torch.add(_band(by_distance, clips, frames), unseen, out=weights[:, :, rows])
    scores = weights.flatten(0, 1).baddbmm_(for_content, key.mT)
    torch.softmax(scores, 2, out=scores)
    result.view(-1, heads, size).copy_(torch.bmm(scores, value).view(heads, -1, size).transpose(0, 1))
    return result, parts, weights


def _outputs(projected: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    clips, frames, _parts, heads, size = projected.shape
    result = projected.new_empty(clips * frames, heads * size)
    parts = projected.new_empty(
        4, heads, clips, frames, size
    )  # queries for content and distance, keys, values
    return result, parts, projected.new_empty(heads, clips, frames, frames)


def _backward(
    incoming: Tensor, table: Tensor, parts: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    to_projected, to_biases, to_table = _gradients(incoming, table, parts, weights)
    _, heads, clips, frames, size = parts.shape
    for_content, _, key, value = parts.flatten(1, 2)
    to_query, to_key, to_value = to_projected.permute(2, 3, 0, 1, 4)
    to_mixed = _by_head(incoming, heads).view(value.shape)
    weights = weights.flatten(0, 1)
    # Where the scores would be transposed, the product is: that takes half the time.
    to_value.copy_(torch.bmm(to_mixed.mT, weights).mT.view(to_value.shape))
    to_scores = torch.bmm(to_mixed, value.mT)
    torch._softmax_backward_data(to_scores, weights, 2, weights.dtype, grad_input=to_scores)
    to_key.copy_(torch.bmm(for_content.mT, to_scores).mT.view(to_key.shape))
    to_queries = parts.new_empty(parts[:2].shape)
    torch.bmm(to_scores, key, out=to_queries[0].flatten(0, 1))

    to_scores = to_scores.view(heads, clips, frames, frames)
    distances = _by_head(table, heads)
    to_distances = to_biases.new_zeros(distances.mT.shape)
    spread = to_scores[:0]
    for rows, span in _chunks(to_scores):
        queries = parts[1, :, :, rows].flatten(1, 2)
        shape = *queries.shape[:2], span.stop - span.start
        if spread.shape != shape:  # otherwise it is still zero beside the band
            spread = to_scores.new_zeros(shape)
        _band(spread, clips, frames).copy_(to_scores[:, :, rows])
        to_queries[1, :, :, rows] = torch.bmm(spread, distances[:, span]).view(heads, clips, -1, size)
        to_distances[..., span].add_(torch.bmm(queries.mT, spread))

    to_queries *= size**-0.5
    torch.add(to_queries[0], to_queries[1], out=to_query)
    torch.sum(to_queries, (2, 3), dtype=to_biases.dtype, out=to_biases.view(2, heads, size))
    to_table.copy_(to_distances.flatten(0, 1).T)
    return to_projected, to_biases, to_table


def _gradients(
    _incoming: Tensor, table: Tensor, parts: Tensor, _weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    _, heads, clips, frames, size = parts.shape
    to_biases = parts.new_empty(2, heads * size, dtype=torch.promote_types(parts.dtype, torch.float32))
    return parts.new_empty(clips, frames, 3, heads, size), to_biases, table.new_empty(table.shape)


def _by_head(rows: Tensor, heads: int) -> Tensor:
    return rows.unflatten(1, (heads, -1)).transpose(0, 1).contiguous()


def _chunks(scores: Tensor) -> Iterator[tuple[slice, slice]]:
    """Each chunk's queries, and the rows of the table with the distances that they meet."""
    frames = scores.shape[-1]
    count = max(1, round(frames / CHUNK)) if scores.is_cpu else 1
    size = -(-frames // count)
    for first in range(0, frames, size):
        stop = min(frames, first + size)
        yield slice(first, stop), slice(frames - stop, 2 * frames - first)


def _band(by_distance: Tensor, clips: int, frames: int) -> Tensor:
    """(heads, clips C, T + C) scores of a chunk, viewed as (heads, clips, C, T) scores by key."""
    heads, rows, width = by_distance.shape
    chunk = rows // clips
    strides = rows * width, chunk * width, width - 1, 1
    return by_distance.as_strided((heads, clips, chunk, frames), strides, chunk - 1)


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs[2], *output[1:])


class _Banded(torch.autograd.Function):
    """Outside the compiler, since the first call of a custom operator imports it, which takes seconds."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        output = _forward(*inputs)
        _keep(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, incoming: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        with full_precision(incoming):
            return *_backward(incoming, *ctx.saved_tensors), None


_opaque_forward = torch.library.custom_op("legato::banded_attention", _forward, mutates_args=())
_opaque_backward = torch.library.custom_op("legato::banded_attention_backward", _backward, mutates_args=())
_opaque_forward.register_fake(_outputs)
_opaque_backward.register_fake(_gradients)
_opaque_forward.register_autograd(
    lambda ctx, incoming, *_: (*_opaque_backward(incoming, *ctx.saved_tensors), None), setup_context=_keep
)
