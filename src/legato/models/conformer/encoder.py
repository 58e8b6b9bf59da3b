"""The Conformer encoder (Gulati et al. 2020). Neither padding nor batch-mates change a clip's output."""

import math
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from legato.ops.dropout import add_dropped, dropout
from legato.ops.norms import MaskedBatchNorm
from legato.ops.padding import round_length, valid
from legato.ops.windows import Lengths
from legato.settings import Settings

SUBSAMPLING = 4


class EncoderSettings(Settings):
    width: int = Field(144, ge=2, multiple_of=2)
    blocks: int = Field(16, ge=1)
    heads: int = Field(4, ge=1)
    kernel: int = Field(32, ge=1, description="of the depthwise convolution, in subsampled frames")
    expansion: int = Field(4, ge=1, description="of the feed-forward layers")
    filters: int = Field(144, ge=1, description="of the two subsampling convolutions")
    norm: Literal["layer", "batch"] = Field("layer", description="inside the convolution module")
    dropout: float = Field(0.1, ge=0, lt=1)

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


def subsampled(frames: Lengths) -> Lengths:
    return (frames + SUBSAMPLING - 1) // SUBSAMPLING


class Subsampling(nn.Module):
    """Two strided convolutions. In time they look only backwards, so they never see a clip's padding."""

    def __init__(self, bins: int, filters: int, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, filters, 3, stride=2)
        self.second = nn.Conv2d(filters, filters, 3, stride=2)
        self.project = nn.Linear(filters * math.ceil(bins / SUBSAMPLING), width)

    def forward(self, features: Tensor) -> Tensor:
        _, frames, bins = features.shape
        spare = SUBSAMPLING * round_length((frames + SUBSAMPLING - 1) // SUBSAMPLING) - frames
        # Padding once, while the image has one channel, spares both convolutions their slow border kernels.
        padded = functional.pad(features, (3, -bins % SUBSAMPLING, 6, spare))
        # On one channel a plain product beats a convolution. Channels then stay last, so nothing is copied.
        patches = padded.unfold(1, 3, 2).unfold(2, 3, 2)
        image = functional.linear(patches.reshape(-1, 9), self.first.weight.flatten(1), self.first.bias)
        image = self.second(image.relu_().unflatten(0, patches.shape[:3]).permute(0, 3, 1, 2)).relu_()
        return self.project(image.permute(0, 2, 3, 1).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int, expansion: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, width * expansion)
        self.contract = nn.Linear(width * expansion, width)

    def forward(self, hidden: Tensor, rate: float) -> Tensor:
        return self.contract(dropout(functional.silu(self.expand(self.norm(hidden))), rate))


class RelativeAttention(nn.Module):
    """Self-attention scored by content and by distance, as in Transformer-XL."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.distance = nn.Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(width))
        self.distance_bias = nn.Parameter(torch.zeros(width))
        self.output = nn.Linear(width, width)

    def forward(self, hidden: Tensor, distances: Tensor, padding: Tensor) -> Tensor:
        clips, frames, width = hidden.shape
        size = width // self.heads
        # Heads lead, so that all clips share one product with the distances.
        projected = self.project(self.norm(hidden)).view(clips, frames, 3, self.heads, size)
        query, key, value = projected.permute(2, 3, 0, 1, 4).contiguous()
        biases = torch.stack([self.content_bias, self.distance_bias]).view(2, self.heads, 1, 1, size)
        for_content, for_distance = (query + biases.to(query.dtype)) * size**-0.5
        table = self.distance(distances).view(-1, self.heads, size).permute(1, 2, 0)
        by_distance = _by_key(torch.bmm(for_distance.flatten(1, 2), table).unflatten(1, (clips, frames)))
        scores = (for_content @ key.mT).add_(by_distance).add_(padding.to(query.dtype))
        mixed = scores.softmax(3, dtype=scores.dtype) @ value
        return self.output(mixed.permute(1, 2, 0, 3).reshape(clips, frames, width))


def _by_key(scores: Tensor) -> Tensor:
    """Scores by (..., query, distance), distances T - 1 down to -T, viewed by (..., query, key)."""
    frames = scores.shape[-2]
    if torch.compiler.is_exporting():  # ONNX has no strides
        position = torch.arange(frames, device=scores.device)
        return scores.gather(-1, (position - position[:, None] + frames - 1).expand(*scores.shape[:-1], -1))
    return scores.as_strided(
        (*scores.shape[:-1], frames), (*scores.stride()[:-2], 2 * frames - 1, 1), frames - 1
    )


def _sinusoids(frames: int, width: int, device: torch.device) -> Tensor:
    distance = torch.arange(frames - 1, -frames - 1, -1, device=device)
    angles = distance[:, None] * 10_000 ** (-torch.arange(0, width, 2, device=device) / width)
    return torch.cat([angles.sin(), angles.cos()], 1)


class Convolution(nn.Module):
    """By default LayerNorm stands where the paper has BatchNorm, which makes a clip depend on its batch."""

    def __init__(self, width: int, kernel: int, norm: str) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 2 * width)
        # Time is the height. As the width, some lengths hang oneDNN's bf16 kernel on the CPU for good.
        self.depthwise = nn.Conv2d(width, width, (kernel, 1), padding=(kernel // 2, 0), groups=width)
        self.inner_norm = nn.LayerNorm(width) if norm == "layer" else MaskedBatchNorm(width)
        self.output = nn.Linear(width, width)

    def forward(self, hidden: Tensor, real: Tensor) -> Tensor:
        gated = functional.glu(self.expand(self.norm(hidden))) * real
        mixed = self.depthwise(gated[:, :, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, :, 0]
        mixed = mixed[:, 1 - self.depthwise.kernel_size[0] % 2 :]  # an even kernel gives one frame too many
        masked = isinstance(self.inner_norm, MaskedBatchNorm)
        return self.output(
            functional.silu(self.inner_norm(mixed, real) if masked else self.inner_norm(mixed))
        )


class Block(nn.Module):
    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        self.before = FeedForward(settings.width, settings.expansion)
        self.attention = RelativeAttention(settings.width, settings.heads)
        self.convolution = Convolution(settings.width, settings.kernel, settings.norm)
        self.after = FeedForward(settings.width, settings.expansion)
        self.norm = nn.LayerNorm(settings.width)

    def forward(
        self, hidden: Tensor, distances: Tensor, real: Tensor, padding: Tensor, rate: float
    ) -> Tensor:
        hidden = add_dropped(hidden, self.before(hidden, rate), rate, 0.5)
        hidden = add_dropped(hidden, self.attention(hidden, distances, padding), rate)
        hidden = add_dropped(hidden, self.convolution(hidden, real), rate)
        return self.norm(add_dropped(hidden, self.after(hidden, rate), rate, 0.5))


class Encoder(nn.Module):
    def __init__(self, bins: int, settings: EncoderSettings) -> None:
        super().__init__()
        self.settings = settings
        self.subsampling = Subsampling(bins, settings.filters, settings.width)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.blocks))

    def forward(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        rate = self.settings.dropout if self.training else 0.0
        # Unscaled, the audio starts out fainter than the blocks' own noise, and learning starts later.
        hidden = dropout(self.subsampling(features) * self.settings.width**0.5, rate)
        frames = subsampled(frames)
        real = valid(frames, hidden.shape[1]).to(hidden.dtype)
        padding = real.log()[:, None, :]  # 0 for a real key, minus infinity for padding
        distances = _sinusoids(hidden.shape[1], hidden.shape[2], hidden.device).to(hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, distances, real[..., None], padding, rate)
        return hidden, frames
