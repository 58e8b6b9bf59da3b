"""What all recognisers share: tokens, the loss's count, decoding and scoring."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from legato.decoding import pauses
from legato.decoding.error_rates import errors
from legato.decoding.search import GREEDY, Search
from legato.decoding.words import Emission, Heard, Word, join_words
from legato.models.family import ModelSettings, ShippedTask, count_per_clip
from legato.ops.padding import valid
from legato.settings import Settings
from legato.task import Batch, Column, Loss, Score, Sizes
from legato.text.tokenizers import BLANK, OUTSIDE_VOCABULARY, Tokenizer

Decoder = Callable[[Tensor, Tensor], list[Heard]]  # takes what `listen` returns
Weights = dict[str, Tensor]


class LimitSettings(Settings):
    seconds: float = Field(60.0, gt=0, description="the longest clip to train on")
    shortest_seconds: float = Field(0.0, ge=0)
    tokens: int = Field(1500, ge=1, description="the longest transcript")
    fewest_tokens: int = Field(1, ge=1)


class RecogniserSettings(ModelSettings):
    limits: LimitSettings = LimitSettings()
    loss_per: Literal["token", "clip", "root"] = Field(
        "token", description="`root` divides each clip's loss by the square root of its tokens"
    )


class RecognitionTask(ShippedTask):
    """A family supplies the abstract methods and `frame_seconds`."""

    goal = "wer"
    frame_seconds: float  # of the encoder's output
    window_seconds = math.inf  # the most that the network can hear at once

    def __init__(self, settings: RecogniserSettings, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.tokenizer, self.sample_rate = tokenizer, settings.sample_rate
        self._limits, self._loss_per = settings.limits, settings.loss_per
        self.longest_seconds, self.most_tokens = settings.limits.seconds, settings.limits.tokens

    @abstractmethod
    def listen(self, audio: Tensor, lengths: Tensor, keys: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The encoder's (clips, frames, width) output, and each clip's frames. `keys` ask for masks."""

    @abstractmethod
    def clip_losses(self, encoded: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def decoder(self, search: Search, times: bool = False) -> Decoder:
        """Without `times`, it may leave the words out."""

    @abstractmethod
    def layers(self) -> list[list[nn.Module]]:
        """From the audio up to the output: what a transfer resets from the top and freezes from below."""

    def save_parts(self, folder: Path) -> None:
        self.tokenizer.save(folder)

    def advise(self, seconds: np.ndarray, tokens: np.ndarray, batch_seconds: float) -> None:
        """Tell the user of a setting that would pay on clips of these sizes."""

    def forward(self, batch: Batch) -> Loss:
        encoded, _ = self.listen(batch.audio, batch.lengths, batch.keys if self.training else None)
        losses = self.clip_losses(encoded, batch)
        if self._loss_per == "root":
            losses = losses * batch.columns["tokens"].lengths.clamp(min=1).rsqrt()
        return Loss(loss=losses.sum())

    def counts(self, sizes: Sizes) -> Mapping[str, float]:
        # An update holds a fixed amount of audio, so its tokens vary far less than its clips.
        return {"loss": float(sizes.columns["tokens"].sum()) if self._loss_per == "token" else len(sizes)}

    def columns(self) -> Mapping[str, Column]:
        return {"tokens": Column(self._tokenize, self.tokenizer.fingerprint)}

    def _tokenize(self, clips: Sequence[Any]) -> list[np.ndarray]:
        return [np.array(self.tokenizer.encode(clip.text), np.int32) for clip in clips]

    def unusable(self, sizes: Sizes, values: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        lengths, limits = sizes.columns["tokens"], self._limits
        written = lengths - len(self.tokenizer.encode(""))
        return {
            "empty transcript": written == 0,
            OUTSIDE_VOCABULARY: count_per_clip(values["tokens"] == self.tokenizer.missing, lengths) > 0,
            "fewer tokens than the model's limit": written < limits.fewest_tokens,
            "shorter than the model's limit": sizes.samples < limits.shortest_seconds * self.sample_rate,
        }

    def heard(self, emissions: Sequence[Emission]) -> Heard:
        written, step = self.tokenizer.written, self.frame_seconds
        parts = (Word(written[token], first * step, stop * step) for token, first, stop in emissions)
        return Heard(self.tokenizer.decode([one.token for one in emissions]), join_words(parts))

    def recognise(self, audio: Tensor, lengths: Tensor) -> list[str]:
        return [one.text for one in self.decoder(GREEDY)(*self.listen(audio, lengths))]

    def score(
        self, batch: Batch, decode: Decoder | None = None, tidy: Callable[[str], str] | None = None
    ) -> Score:
        """Every clip counts towards the error rates, even one whose transcript has no defined loss."""
        decode, tidy = decode or self.decoder(GREEDY), tidy or self.tokenizer.normalise
        encoded, frames = self.listen(batch.audio, batch.lengths)
        hypotheses = [one.text for one in decode(encoded, frames)]
        too_long = batch.host_lengths > self.window_seconds * self.sample_rate
        for row in too_long.nonzero()[:, 0].tolist():
            hypotheses[row] = self._in_pieces(batch.audio[row, : batch.host_lengths[row]], decode)
        references, hypotheses = list(map(tidy, batch.texts)), list(map(tidy, hypotheses))
        tokens, losses = batch.columns["tokens"], self.clip_losses(encoded, batch)
        unknown = (tokens.values == self.tokenizer.missing) & valid(tokens.lengths, tokens.values.shape[1])
        defined = ~unknown.any(1) & ~torch.isposinf(losses) & ~too_long.to(losses.device)
        loss = float(losses[defined].sum()), float(tokens.lengths[defined].sum())
        samples = [
            {"id": name, "reference": reference, "hypothesis": hypothesis}
            for name, reference, hypothesis in zip(batch.ids, references, hypotheses, strict=True)
        ]
        return Score({"loss": loss, **errors(references, hypotheses)}, samples)

    def _in_pieces(self, audio: Tensor, decode: Decoder) -> str:
        texts = []
        for _, piece in pauses.pieces([audio.cpu().numpy()], self.sample_rate, self.window_seconds, slack=1):
            part, length = torch.tensor(piece[None]), torch.tensor([len(piece)])
            texts.append(decode(*self.listen(part.to(audio.device), length.to(audio.device)))[0].text)
        return " ".join(texts)


def classifier(width: int, tokenizer: Tokenizer) -> nn.Linear:
    """An output layer that starts with even odds of a blank, which training would have to find first."""
    layer = nn.Linear(width, tokenizer.size)
    layer.bias.data[BLANK] = math.log(tokenizer.size)
    return layer
