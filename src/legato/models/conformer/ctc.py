"""The Conformer with a CTC head."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from torch import Tensor
from torch.nn import functional

from legato.decoding.greedy import greedy_ctc
from legato.models.conformer.base import Conformer, ConformerSettings, classifier
from legato.models.recognition import count_per_clip
from legato.task import Batch, Sizes
from legato.text.tokenizers import BLANK, Tokenizer


class ConformerCtcSettings(ConformerSettings):
    family: Literal["conformer-ctc"] = "conformer-ctc"

    def build(self, tokenizer: Tokenizer) -> "ConformerCtc":
        return ConformerCtc(self, tokenizer)


class ConformerCtc(Conformer):
    def __init__(self, settings: ConformerCtcSettings, tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        self.output = classifier(settings.encoder.width, tokenizer)

    def clip_losses(self, encoded: Tensor, batch: Batch) -> Tensor:
        tokens, frames = batch.columns["tokens"], self.frames(batch.host_lengths)
        scores = self.output(encoded).log_softmax(2, dtype=self.output.weight.dtype).transpose(0, 1)
        return functional.ctc_loss(scores, tokens.values.long(), frames, tokens.host_lengths, BLANK, "none")

    def decode(self, encoded: Tensor, frames: Tensor) -> list[list[int]]:
        return greedy_ctc(self.output(encoded), frames)

    def unusable(self, sizes: Sizes, values: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """CTC needs a frame for each token, and one more between two that are equal."""
        tokens, lengths = values["tokens"], sizes.columns["tokens"]
        repeats = np.diff(tokens, prepend=-1) == 0
        repeats[(np.cumsum(lengths) - lengths)[lengths > 0]] = False
        too_short = self.frames(sizes.samples) < lengths + count_per_clip(repeats, lengths)
        return {**super().unusable(sizes, values), "too short for its transcript": too_short}
