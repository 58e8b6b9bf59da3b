"""A transducer's joint network on chosen cells of the lattice, one tile of them at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

# Values in a tile's widest tensor: a CPU wants them in its cache, a GPU wants few launches.
CPU_TILE, GPU_TILE = 2**20, 2**26
FAR = -1e4  # the log-probability of leaving a cell that was not computed

# Each activation in place, and its gradient from the incoming gradient and the activation's output.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "tanh": (torch.tanh_, torch.ops.aten.tanh_backward),
    "relu": (torch.relu_, lambda gradient, output: gradient * (output > 0)),
    "sigmoid": (torch.sigmoid_, torch.ops.aten.sigmoid_backward),
    "identity": (lambda values: values, lambda gradient, _: gradient),
}


@dataclass(frozen=True)
class Cells:
    wanted: Tensor  # (B, U + 1, T), true for the cells to compute
    most: int  # what the host knows of their number
    tokens: Tensor  # (B * (U + 1), 2): the blank and the next label of each lattice row


class Joint:
    """`inputs` are `encoded`, `predicted`, `weight` and `bias`. Products run in `dtype`, and sums in more."""

    def __init__(self, inputs: Sequence[Tensor], activation: str, dtype: torch.dtype) -> None:
        encoded, predicted, self._weight, self._bias = (tensor.to(dtype) for tensor in inputs)
        self._encoded, self._predicted = encoded.flatten(0, 1), predicted.flatten(0, 1)
        self._activate, self._differentiate = ACTIVATIONS[activation]
        self._sums = torch.promote_types(dtype, torch.float32)

    def exits(self, cells: Cells) -> Tensor:
        """(B, U + 1, T, 2): the log-probabilities of the blank and of the next label."""
        kept = self._bias.new_full((cells.wanted.numel() + 1, 2), FAR, dtype=self._sums)
        for positions, _, label_rows, _, logits in self._tiles(cells):
            log_probabilities = logits.log_softmax(1, dtype=self._sums)
            kept.index_copy_(0, positions, log_probabilities.gather(1, cells.tokens[label_rows]))
        return kept[:-1].view(*cells.wanted.shape, 2)

    def gradients(self, cells: Cells, flows: Tensor) -> list[Tensor]:
        """Of the inputs, flattened, given minus the gradient of the exits."""
        inputs = self._encoded, self._predicted, self._weight, self._bias
        encoded, predicted, weight, bias = totals = [x.new_zeros(x.shape, dtype=self._sums) for x in inputs]
        flows = functional.pad(flows.view(-1, 2), (0, 0, 0, 1))
        for positions, frame_rows, label_rows, hidden, logits in self._tiles(cells):
            flow = flows.index_select(0, positions)
            to_logits = logits.softmax(1, dtype=self._sums).mul_(flow.sum(1, keepdim=True))
            to_logits.scatter_add_(1, cells.tokens[label_rows], -flow)
            bias += to_logits.sum(0)
            to_logits = to_logits.to(hidden.dtype)
            weight += to_logits.T @ hidden
            to_sum = self._differentiate(to_logits @ self._weight, hidden).to(self._sums)
            encoded.index_add_(0, frame_rows, to_sum)
            predicted.index_add_(0, label_rows, to_sum)
        return totals

    def _tiles(self, cells: Cells) -> Iterator[tuple[Tensor, ...]]:
        """Positions, their rows in `encoded` and `predicted`, and the joint's hidden layer and output.

        Counting the wanted cells is free only on the CPU. Elsewhere the list is filled up with one spare
        position beyond the lattice, which computes as its first cell.
        """
        (_, rows, longest), wanted = cells.wanted.shape, cells.wanted.flatten()
        if wanted.is_cpu:
            positions = wanted.nonzero()[:, 0]
        else:
            positions = torch.nonzero_static(wanted, size=cells.most, fill_value=len(wanted))[:, 0]
        label_rows = positions % len(wanted) // longest
        frame_rows = label_rows // rows * longest + positions % longest
        size = max(1, (CPU_TILE if wanted.is_cpu else GPU_TILE) // max(self._weight.shape))
        for tile in zip(positions.split(size), frame_rows.split(size), label_rows.split(size), strict=True):
            hidden = self._encoded.index_select(0, tile[1]).add_(self._predicted.index_select(0, tile[2]))
            hidden = self._activate(hidden)
            yield *tile, hidden, functional.linear(hidden, self._weight, self._bias)
