"""The Conformer with a CTC head."""

from typing import Literal

from torch import nn

from legato.models.conformer.base import Conformer, ConformerSettings
from legato.models.ctc import CtcTask
from legato.models.recognition import classifier
from legato.text.tokenizers import Tokenizer


class ConformerCtcSettings(ConformerSettings):
    family: Literal["conformer-ctc"] = "conformer-ctc"

    def build(self, tokenizer: Tokenizer) -> "ConformerCtc":
        return ConformerCtc(self, tokenizer)


class ConformerCtc(Conformer, CtcTask):
    def __init__(self, settings: ConformerCtcSettings, tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        self.output = classifier(settings.encoder.width, tokenizer)

    def head(self) -> list[nn.Module]:
        return [self.output]
