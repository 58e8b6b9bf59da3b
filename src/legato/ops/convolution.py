"""Convolution over time with the channels last, which spares a transpose before and after."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def over_time(hidden: Tensor, layer: nn.Conv1d) -> Tensor:
    """`layer` on (clips, frames, channels)."""
    stride, padding = layer.stride[0], int(layer.padding[0])
    if layer.groups == 1 and hidden.device.type == "cpu" and not torch.compiler.is_exporting():
        # A window's frames lie side by side, and a CPU multiplies matrices twice as fast as it convolves.
        flat = (functional.pad(hidden, (0, 0, padding, padding)) if padding else hidden).flatten(1)
        windows = flat.unfold(1, layer.weight[0].numel(), stride * layer.in_channels)
        mixed = functional.linear(windows.flatten(0, 1), layer.weight.mT.flatten(1), layer.bias)
        return mixed.unflatten(0, windows.shape[:2])
    # Time is the height. As the width, some lengths hang oneDNN's bf16 kernel on the CPU for good.
    image, weight = hidden[:, :, None].permute(0, 3, 1, 2), layer.weight[..., None]
    mixed = functional.conv2d(image, weight, layer.bias, (stride, 1), (padding, 0), groups=layer.groups)
    return mixed.permute(0, 2, 3, 1)[:, :, 0]
