"""What all recognisers share: features, tokens, the loss's count, and scoring."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from legato.decoding.error_rates import errors
from legato.ops.augment import MaskSettings, spec_augment
from legato.ops.features import Features, FeatureSettings
from legato.ops.padding import valid
from legato.settings import Settings
from legato.task import Batch, Column, Loss, Score, Sizes, Task
from legato.text.learning import TextSettings
from legato.text.tokenizers import BLANK, OUTSIDE_VOCABULARY, Tokenizer


class LimitSettings(Settings):
    seconds: float = Field(60.0, gt=0, description="the longest clip to train on")
    tokens: int = Field(1500, ge=1, description="the longest transcript")


class RecogniserSettings(Settings, ABC):
    family: str
    text: TextSettings = TextSettings()
    features: FeatureSettings = FeatureSettings()
    masks: MaskSettings = MaskSettings()
    limits: LimitSettings = LimitSettings()

    @abstractmethod
    def build(self, tokenizer: Tokenizer) -> "RecognitionTask": ...


class RecognitionTask(Task, ABC):
    """A family supplies `encode`, `clip_losses` and `decode`."""

    goal = "wer"

    def __init__(self, settings: RecogniserSettings, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.tokenizer, self.masks = tokenizer, settings.masks
        self.features = Features(settings.features)
        self.sample_rate = settings.features.sample_rate
        self.longest_seconds, self.most_tokens = settings.limits.seconds, settings.limits.tokens

    @abstractmethod
    def encode(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's (clips, frames, width) output, and each clip's frames in it."""

    @abstractmethod
    def clip_losses(self, encoded: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def decode(self, encoded: Tensor, frames: Tensor) -> list[list[int]]: ...

    def forward(self, batch: Batch) -> Loss:
        features, frames = self.features(batch.audio, batch.lengths)
        if self.training:
            features = spec_augment(features, frames, batch.keys, self.masks)
        return Loss(loss=self.clip_losses(self.encode(features, frames)[0], batch).sum())

    def counts(self, sizes: Sizes) -> Mapping[str, float]:
        # An update holds a fixed amount of audio, so its tokens vary far less than its clips.
        return {"loss": float(sizes.columns["tokens"].sum())}

    def columns(self) -> Mapping[str, Column]:
        return {"tokens": Column(self._tokenize, self.tokenizer.fingerprint)}

    def _tokenize(self, clips: Sequence[Any]) -> list[np.ndarray]:
        return [np.array(self.tokenizer.encode(clip.text), np.int32) for clip in clips]

    def unusable(self, sizes: Sizes, values: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        lengths = sizes.columns["tokens"]
        return {
            "empty transcript": lengths == 0,
            OUTSIDE_VOCABULARY: count_per_clip(values["tokens"] == BLANK, lengths) > 0,
        }

    def recognise(self, audio: Tensor, lengths: Tensor) -> list[str]:
        return self._transcripts(*self.encode(*self.features(audio, lengths)))

    def _transcripts(self, encoded: Tensor, frames: Tensor) -> list[str]:
        return [self.tokenizer.decode(tokens) for tokens in self.decode(encoded, frames)]

    def score(self, batch: Batch) -> Score:
        """Every clip counts towards the error rates, even one whose transcript has no defined loss."""
        encoded, frames = self.encode(*self.features(batch.audio, batch.lengths))
        references = [self.tokenizer.normalise(text) for text in batch.texts]
        hypotheses = self._transcripts(encoded, frames)
        tokens, losses = batch.columns["tokens"], self.clip_losses(encoded, batch)
        unknown = ((tokens.values == BLANK) & valid(tokens.lengths, tokens.values.shape[1])).any(1)
        defined = ~unknown & ~torch.isposinf(losses)
        loss = float(losses[defined].sum()), float(tokens.lengths[defined].sum())
        samples = [
            {"id": name, "reference": reference, "hypothesis": hypothesis}
            for name, reference, hypothesis in zip(batch.ids, references, hypotheses, strict=True)
        ]
        return Score({"loss": loss, **errors(references, hypotheses)}, samples)


def count_per_clip(marks: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many of the marks on a column's values, which lie end to end, fall in each clip."""
    owners = np.searchsorted(np.cumsum(lengths), np.flatnonzero(marks), side="right")
    return np.bincount(owners, minlength=len(lengths))
