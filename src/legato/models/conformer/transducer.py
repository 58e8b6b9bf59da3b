"""The Conformer with a transducer head: an LSTM over the labels so far, and a joint network."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from legato.decoding.greedy import State, greedy_transducer
from legato.models.conformer.base import Conformer, ConformerSettings, classifier
from legato.ops.dropout import dropout
from legato.ops.transducer import transducer_loss
from legato.settings import Settings
from legato.task import Batch
from legato.text.tokenizers import BLANK, Tokenizer

BYTES_PER_CELL = 160  # the lattice's float64 tensors and the cells' positions


class PredictorSettings(Settings):
    embedding: int = Field(320, ge=1)
    width: int = Field(320, ge=1)
    layers: int = Field(1, ge=1)
    dropout: float = Field(0.0, ge=0, lt=1, description="on the embedding and on the output")


class ConformerTransducerSettings(ConformerSettings):
    family: Literal["conformer-transducer"] = "conformer-transducer"
    predictor: PredictorSettings = PredictorSettings()
    joint: int = Field(320, ge=1, description="the joint network's width")

    def build(self, tokenizer: Tokenizer) -> "ConformerTransducer":
        return ConformerTransducer(self, tokenizer)


class ConformerTransducer(Conformer):
    def __init__(self, settings: ConformerTransducerSettings, tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        self.predictor = predictor = settings.predictor
        self.embedding = nn.Embedding(tokenizer.size, predictor.embedding)
        self.lstm = nn.LSTM(predictor.embedding, predictor.width, predictor.layers, batch_first=True)
        self.norm = nn.LayerNorm(predictor.width)
        self.from_predictor = nn.Linear(predictor.width, settings.joint, bias=False)
        self.from_encoder = nn.Linear(settings.encoder.width, settings.joint)
        self.output = classifier(settings.joint, tokenizer)
        self._products_per_cell = settings.joint * tokenizer.size

    def predict(self, tokens: Tensor, state: State | None) -> tuple[Tensor, State]:
        rate = self.predictor.dropout if self.training else 0.0
        # The LSTM is a small part of the work, and in float32 it has a fused kernel on every device.
        with torch.autocast("cuda" if tokens.is_cuda else "cpu", enabled=False):
            hidden, after = self.lstm(dropout(self.embedding(tokens), rate), state)
        return self.from_predictor(dropout(self.norm(hidden), rate)), after

    def join(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        return self.output(torch.tanh(encoded + predicted))

    def clip_losses(self, encoded: Tensor, batch: Batch) -> Tensor:
        tokens = batch.columns["tokens"]
        predicted, _ = self.predict(functional.pad(tokens.values, (1, 0), value=BLANK), None)
        joint = self.from_encoder(encoded), predicted, self.output.weight, self.output.bias
        return transducer_loss(
            *joint, tokens.values, self.frames(batch.host_lengths), tokens.host_lengths, BLANK
        )

    def decode(self, encoded: Tensor, frames: Tensor) -> list[list[int]]:
        return greedy_transducer(self, self.from_encoder(encoded), frames)

    def _cells(self, count: int, seconds: float, tokens: int) -> float:
        return count * (seconds * self.frames_per_second + 1) * (tokens + 1)

    def time(self, count: int, seconds: float, tokens: int) -> float:
        return (
            super().time(count, seconds, tokens)
            + self._cells(count, seconds, tokens) * self._products_per_cell
        )

    def memory(self, count: int, seconds: float, tokens: int) -> float:
        return super().memory(count, seconds, tokens) + self._cells(count, seconds, tokens) * BYTES_PER_CELL
