"""The exact transducer loss, fused with the joint network.

The joint runs on one tile of cells at a time and only two log-probabilities per cell are kept. The backward
pass computes each tile again, so memory grows with the lattice and never with lattice times vocabulary.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from legato.errors import LegatoError, suggestion
from legato.ops.lattice import Lattice
from legato.ops.padding import valid

# Values in a tile's widest tensor: a CPU wants them in its cache, a GPU wants few launches.
CPU_TILE, GPU_TILE = 2**20, 2**26

# Each activation in place, and its gradient from the incoming gradient and the activation's output.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "tanh": (torch.tanh_, torch.ops.aten.tanh_backward),
    "relu": (torch.relu_, lambda gradient, output: gradient * (output > 0)),
    "sigmoid": (torch.sigmoid_, torch.ops.aten.sigmoid_backward),
    "identity": (lambda values: values, lambda gradient, _: gradient),
}


def transducer_loss(
    encoded: Tensor,
    predicted: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    frames: Tensor,
    target_lengths: Tensor,
    blank: int = 0,
    activation: str = "tanh",
) -> Tensor:
    """Each clip's negative log-likelihood under the joint `linear(activation(encoded[t] + predicted[u]))`.

    Shapes are (B, T, D), (B, U + 1, D), (V, D), (V,), (B, U), (B,) and (B,); the result is (B,). Nothing is
    read back from a GPU, so pass the two lengths as CPU tensors: padded cells are skipped only if the host
    knows where they are. Under autocast the joint runs in 16 bits and its sums in 32.
    """
    _check(encoded, predicted, weight, bias, targets, frames, target_lengths, blank, activation)
    device = "cuda" if encoded.is_cuda else "cpu"
    dtype = torch.promote_types(torch.promote_types(encoded.dtype, predicted.dtype), weight.dtype)
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        cells = _Cells.of(encoded, predicted, targets, frames, target_lengths, blank % len(weight))
        return _Loss.apply(encoded, predicted, weight, bias, cells, activation, dtype)


@dataclass(frozen=True)
class _Cells:
    """The cells to compute, as positions in the flattened (B, U + 1, T) lattice."""

    positions: Tensor
    shape: tuple[int, int, int]
    frames: Tensor
    labels: Tensor
    exits: Tensor  # (B * (U + 1), 2): the blank and the next label of each lattice row

    @staticmethod
    def of(
        encoded: Tensor, predicted: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int
    ) -> "_Cells":
        device = encoded.device
        clips, rows, longest = shape = len(encoded), predicted.shape[1], encoded.shape[1]
        on_host = frames.is_cpu and labels.is_cpu
        count = int((frames.long() * (labels.long() + 1)).sum()) if on_host else 0
        frames, labels = _send(frames, device), _send(labels, device)
        if on_host:
            real = valid(labels + 1, rows)[:, :, None] & valid(frames, longest)[:, None, :]
            positions = torch.nonzero_static(real.flatten(), size=count)[:, 0]
        else:
            positions = torch.arange(clips * rows * longest, device=device)
        following = functional.pad(_send(targets, device), (0, 1)).where(valid(labels, rows), blank).flatten()
        exits = torch.stack([torch.full_like(following, blank), following], 1)
        return _Cells(positions, shape, frames, labels, exits)

    def tiles(self, positions: Tensor, width: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each tile: its positions, and their rows in the flattened `encoded` and `predicted`."""
        _, rows, longest = self.shape
        label_rows = positions // longest
        frame_rows = label_rows // rows * longest + positions % longest
        size = max(1, (CPU_TILE if positions.is_cpu else GPU_TILE) // width)
        return zip(positions.split(size), frame_rows.split(size), label_rows.split(size), strict=True)


def _send(numbers: Tensor, device: torch.device) -> Tensor:
    numbers = numbers.long()
    pinned = numbers.pin_memory() if numbers.is_cpu and device.type == "cuda" else numbers
    return pinned.to(device, non_blocking=True)


class _Joint:
    def __init__(self, inputs: tuple[Tensor, ...], activation: str, dtype: torch.dtype) -> None:
        encoded, predicted, self.weight, self.bias = (tensor.to(dtype) for tensor in inputs)
        self.encoded, self.predicted = encoded.flatten(0, 1), predicted.flatten(0, 1)
        self.activate, self.differentiate = ACTIVATIONS[activation]
        self.width = max(self.weight.shape)
        self.sums = torch.promote_types(dtype, torch.float32)

    def __call__(self, frame_rows: Tensor, label_rows: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.encoded.index_select(0, frame_rows).add_(self.predicted.index_select(0, label_rows))
        hidden = self.activate(hidden)
        return hidden, functional.linear(hidden, self.weight, self.bias)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, cells, activation, dtype = arguments
        joint = _Joint(tuple(inputs), activation, dtype)
        kept = joint.bias.new_zeros((*cells.shape, 2), dtype=joint.sums)
        for positions, frame_rows, label_rows in cells.tiles(cells.positions, joint.width):
            log_probabilities = joint(frame_rows, label_rows)[1].log_softmax(1, dtype=joint.sums)
            exits = log_probabilities.gather(1, cells.exits.index_select(0, label_rows))
            kept.view(-1, 2).index_copy_(0, positions, exits)
        lattice = Lattice(kept[..., 0], kept[..., 1], cells.frames, cells.labels)
        ctx.save_for_backward(*inputs)
        ctx.rest = cells, activation, dtype, lattice
        return -lattice.log_likelihood.to(joint.sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (cells, activation, dtype, lattice) = ctx.saved_tensors, ctx.rest
        with torch.autocast("cuda" if incoming.is_cuda else "cpu", enabled=False):
            joint = _Joint(inputs, activation, dtype)
            flows = torch.stack(lattice.flows(), 3)
            positions = _visited(cells.positions, flows, dtype)
            flows = (flows * incoming[:, None, None, None]).to(joint.sums).view(-1, 2)
            totals = _gradients(joint, cells, positions, flows)
        gradients = (
            total.view(tensor.shape).to(tensor.dtype) for total, tensor in zip(totals, inputs, strict=True)
        )
        return *gradients, None, None, None


def _visited(positions: Tensor, flows: Tensor, dtype: torch.dtype) -> Tensor:
    """Leave out cells so unlikely that their gradient is below rounding: usually more than half.

    Picking them reads values, which is free only on the CPU.
    """
    if not positions.is_cpu:
        return positions
    negligible = min(1e-7, torch.finfo(dtype).eps / 100)
    return positions[~(flows.sum(3).flatten()[positions] < negligible)]  # a NaN stays, and shows


def _gradients(joint: _Joint, cells: _Cells, visited: Tensor, flows: Tensor) -> list[Tensor]:
    inputs = joint.encoded, joint.predicted, joint.weight, joint.bias
    encoded, predicted, weight, bias = totals = [x.new_zeros(x.shape, dtype=joint.sums) for x in inputs]
    for positions, frame_rows, label_rows in cells.tiles(visited, joint.width):
        hidden, logits = joint(frame_rows, label_rows)
        flow = flows.index_select(0, positions)
        to_logits = logits.softmax(1, dtype=joint.sums).mul_(flow.sum(1, keepdim=True))
        to_logits.scatter_add_(1, cells.exits.index_select(0, label_rows), -flow)
        bias += to_logits.sum(0)
        to_logits = to_logits.to(hidden.dtype)
        weight += to_logits.T @ hidden
        to_sum = joint.differentiate(to_logits @ joint.weight, hidden).to(joint.sums)
        encoded.index_add_(0, frame_rows, to_sum)
        predicted.index_add_(0, label_rows, to_sum)
    return totals


def _check(
    encoded: Tensor,
    predicted: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    frames: Tensor,
    labels: Tensor,
    blank: int,
    activation: str,
) -> None:
    if activation not in ACTIVATIONS:
        raise LegatoError(f"Unknown activation {activation!r}. {suggestion(activation, ACTIVATIONS)}")
    shapes = [tuple(tensor.shape) for tensor in (encoded, predicted, weight, bias, targets, frames, labels)]
    agree = [len(shape) for shape in shapes] == [3, 3, 2, 1, 2, 1, 1]
    if agree:
        (b, t, d), u, v = encoded.shape, targets.shape[1], len(weight)
        agree = shapes == [(b, t, d), (b, u + 1, d), (v, d), (v,), (b, u), (b,), (b,)]
    if not agree:
        raise LegatoError(
            "transducer_loss takes shapes (B, T, D), (B, U + 1, D), (V, D), (V,), (B, U), (B,) and (B,), "
            f"not {', '.join(map(str, shapes))}."
        )
    if not -v <= blank < v:
        raise LegatoError(f"The blank, {blank}, is not among the {v} classes.")
    if frames.is_cpu and bool(((frames < 1) | (frames > t)).any()):
        raise LegatoError(f"`frames` must be from 1 to {t}, not {frames.tolist()}.")
    if labels.is_cpu and bool(((labels < 0) | (labels > u)).any()):
        raise LegatoError(f"`target_lengths` must be from 0 to {u}, not {labels.tolist()}.")
    if labels.is_cpu and targets.is_cpu and bool((((targets < 0) | (targets >= v)) & valid(labels, u)).any()):
        raise LegatoError(f"`targets` must be from 0 to {v - 1}.")
