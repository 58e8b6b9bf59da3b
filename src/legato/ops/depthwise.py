"""A convolution of each channel along time, on (clips, frames, channels).

The compiler sees it as one operator. Shown the image that is one bin wide, it would build the backward
pass for a single shape.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from legato.ops.autocast import compute_type


def depthwise(hidden: Tensor, weight: Tensor, bias: Any) -> Tensor:
    """`weight` is (channels, 1, kernel, 1). An even kernel gives one frame more."""
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        return _forward(*(part.to(compute_type(hidden)) for part in (hidden, weight, bias)))
    return _convolve(hidden, weight, bias)


def _image(hidden: Tensor) -> Tensor:
    """Time is the height. As the width, some lengths hang oneDNN's bf16 kernel on the CPU for good."""
    return hidden[:, :, None].permute(0, 3, 1, 2)


def _frames(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(2)


def _convolve(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if not hidden.is_cpu:  # cuDNN has had slow paths for long grouped kernels with the channels last
        return functional.conv1d(hidden.mT, weight[..., 0], bias, 1, weight.shape[2] // 2, 1, len(weight)).mT
    return _frames(
        functional.conv2d(_image(hidden), weight, bias, 1, (weight.shape[2] // 2, 0), 1, len(weight))
    )


@torch.library.custom_op("legato::depthwise", mutates_args=())
def _forward(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _convolve(hidden, weight, bias).contiguous()


@torch.library.custom_op("legato::depthwise_backward", mutates_args=())
def _backward(incoming: Tensor, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    reach = weight.shape[2] // 2
    differentiate = torch.ops.aten.convolution_backward
    if not hidden.is_cpu:
        tensors = incoming.mT.contiguous(), hidden.mT.contiguous(), weight[..., 0]
        found = differentiate(*tensors, [len(weight)], [1], [reach], [1], False, [0], len(weight), [True] * 3)
        return found[0].mT.contiguous(), found[1][..., None].contiguous(), found[2]
    tensors = _image(incoming.contiguous()), _image(hidden), weight
    geometry = [1, 1], [reach, 0], [1, 1], False, [0, 0]
    found = differentiate(*tensors, [len(weight)], *geometry, len(weight), [True] * 3)
    return _frames(found[0]).contiguous(), found[1].contiguous(), found[2]


@_forward.register_fake
def _(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return hidden.new_empty(hidden.shape[0], hidden.shape[1] + 1 - weight.shape[2] % 2, hidden.shape[2])


@_backward.register_fake
def _(incoming: Tensor, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), weight.new_empty(weight.shape), weight.new_empty(len(weight))


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


_forward.register_autograd(lambda ctx, incoming: _backward(incoming, *ctx.saved_tensors), setup_context=_keep)
