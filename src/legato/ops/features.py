"""Log-mel and MFCC features of a padded batch. A clip's features never depend on its padding."""

from typing import Literal, Self, TypeVar

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from legato.ops.padding import valid
from legato.settings import Settings

Lengths = TypeVar("Lengths", Tensor, np.ndarray)

SILENCE = 1e-10


class FeatureSettings(Settings):
    kind: Literal["log-mel", "mfcc"] = "log-mel"
    sample_rate: int = Field(16_000, ge=1000, le=384_000)
    window_ms: float = Field(25.0, ge=1)
    step_ms: float = Field(10.0, ge=1)
    mels: int = Field(80, ge=1)
    coefficients: int = Field(26, ge=1, description="of an MFCC")
    preemphasis: float = Field(0.97, ge=0, le=1)
    peak: bool = Field(True, description="scale each clip to a peak of 1 first")
    range_db: float = Field(80.0, gt=0, description="the floor, below each clip's loudest bin")
    normalise: Literal["clip", "bin", "none"] = Field(
        "clip", description="one mean and deviation per clip, or one per clip and bin"
    )

    @model_validator(mode="after")
    def _enough_mels(self) -> Self:
        if self.kind == "mfcc" and self.coefficients > self.mels:
            raise ValueError(f"{self.coefficients} coefficients need at least as many mels, not {self.mels}")
        return self


class Features(nn.Module):
    """Frame n is centred on sample n * step. Filters follow Slaney's scale and have equal area."""

    window: Tensor
    filters: Tensor
    cosines: Tensor | None

    def __init__(self, settings: FeatureSettings) -> None:
        super().__init__()
        self.settings = settings
        width = round(settings.sample_rate * settings.window_ms / 1000)
        self.step = round(settings.sample_rate * settings.step_ms / 1000)
        self.fft = max(2, 1 << (width - 1).bit_length())
        mfcc = settings.kind == "mfcc"
        self.size = settings.coefficients if mfcc else settings.mels
        left = (self.fft - width) // 2
        window = functional.pad(torch.hann_window(width), (left, self.fft - width - left))
        self.register_buffer("window", window, persistent=False)
        filters = _mel_filters(settings.sample_rate, self.fft, settings.mels)
        self.register_buffer("filters", filters, persistent=False)
        self.register_buffer("cosines", _dct(settings.mels, self.size) if mfcc else None, persistent=False)

    def frames(self, samples: Lengths) -> Lengths:
        return samples // self.step + 1

    @torch.no_grad()
    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(clips, frames, size) features, zero beyond each clip's end, and each clip's frames."""
        # Sixteen bits cannot hold the range of a power spectrum.
        with torch.autocast("cuda" if audio.is_cuda else "cpu", enabled=False):
            features = 10 * self._mel_power(self._prepare(audio, lengths)).clamp_(min=SILENCE).log10_()
            frames = self.frames(lengths)
            real = valid(frames, features.shape[1])[..., None]
            loudest = features.amax(2, keepdim=True).masked_fill(~real, -torch.inf).amax(1, keepdim=True)
            features = torch.maximum(features, loudest - self.settings.range_db)
            if self.cosines is not None:
                features = features @ self.cosines
            if self.settings.normalise == "none":
                return features * real, frames
            return normalise(features, real, per_bin=self.settings.normalise == "bin"), frames

    def _prepare(self, audio: Tensor, lengths: Tensor) -> Tensor:
        if self.settings.peak:
            audio = audio / audio.abs().amax(1, keepdim=True).clamp(min=1e-9)
        if self.settings.preemphasis:
            previous = functional.pad(audio[:, :-1], (1, 0))
            audio = torch.sub(audio, previous, alpha=self.settings.preemphasis)
            audio = audio * valid(lengths, audio.shape[1])  # the last sample would spill into the padding
        return audio

    def _mel_power(self, audio: Tensor) -> Tensor:
        windows = functional.pad(audio, (self.fft // 2, self.fft // 2)).unfold(1, self.fft, self.step)
        spectrum = torch.view_as_real(torch.fft.rfft(windows * self.window))
        # Each filter row stands twice, so the product also adds the real and imaginary squares.
        return spectrum.square_().flatten(2) @ self.filters


def normalise(features: Tensor, real: Tensor, per_bin: bool) -> Tensor:
    """Zero mean and unit deviation over each clip's `real` (clips, frames, 1) frames; padding becomes 0."""
    axes = (1,) if per_bin else (1, 2)
    count = real.sum(1, keepdim=True) * (1 if per_bin else features.shape[2])
    centred = (features - (features * real).sum(axes, keepdim=True) / count) * real
    return centred * torch.rsqrt(centred.square().sum(axes, keepdim=True) / count + 1e-5)


def _mel_filters(rate: int, fft: int, mels: int) -> Tensor:
    # Slaney's scale is linear up to 1 kHz, which is 15 mels, and gains 27 mels per factor of 6.4 above.
    per_mel = np.log(6.4) / 27
    top = 15 + np.log(rate / 2000) / per_mel if rate > 2000 else rate / 2 * 0.015
    points = np.linspace(0, top, mels + 2)
    corners = np.where(points < 15, points / 0.015, 1000 * np.exp((points - 15) * per_mel))
    hertz = np.fft.rfftfreq(fft, 1 / rate)
    triangles = [np.interp(hertz, corners[n : n + 3], [0, 1, 0]) for n in range(mels)]
    filters = np.stack(triangles, axis=1) * 2 / (corners[2:] - corners[:-2])
    return torch.tensor(filters.repeat(2, axis=0), dtype=torch.float32)


def _dct(mels: int, coefficients: int) -> Tensor:
    """The orthonormal cosine transform of type II."""
    cosines = np.cos(np.pi / mels * np.outer(np.arange(mels) + 0.5, np.arange(coefficients)))
    return torch.tensor(cosines / np.linalg.norm(cosines, axis=0), dtype=torch.float32)
