"""Convolution over time with the channels last, which spares a transpose before and after."""

from torch import Tensor, nn
from torch.nn import functional


def over_time(hidden: Tensor, layer: nn.Conv1d) -> Tensor:
    """`layer` on (clips, frames, channels)."""
    # Time is the height. As the width, some lengths hang oneDNN's bf16 kernel on the CPU for good.
    image, weight = hidden[:, :, None].permute(0, 3, 1, 2), layer.weight[..., None]
    stride, padding = (layer.stride[0], 1), (int(layer.padding[0]), 0)
    mixed = functional.conv2d(image, weight, layer.bias, stride, padding, groups=layer.groups)
    return mixed.permute(0, 2, 3, 1)[:, :, 0]
