"""The CTC loss. PyTorch's own copies the lengths from the host and waits, so a GPU gets a kernel."""

import torch
from torch import Tensor
from torch.nn import functional

from legato.ops.gate import Gate, examples, with_gradients


def ctc_loss(scores: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int) -> Tensor:
    """Each clip's negative log-likelihood, from the (clips, frames, classes) output of a log-softmax."""
    if GATE.opens(scores.device, scores.dtype):
        from legato.ops.kernels.ctc import Ctc

        return Ctc.apply(scores, targets, frames, labels, blank)
    return functional.ctc_loss(scores.transpose(0, 1), targets.long(), frames, labels, blank, "none")


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    (logits,) = examples(device, dtype, (3, 21, 6))
    targets = torch.tensor([[1, 2, 2, 5, 1, 3], [4, 4, 4, 0, 0, 0], [0] * 6], device=device)
    frames, labels = torch.tensor([[21, 5, 9], [6, 3, 0]], device=device)
    return with_gradients(ctc_loss(logits.log_softmax(2), targets, frames, labels, 0), [logits])


GATE = Gate("CTC", _trial)
