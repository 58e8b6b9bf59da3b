"""What Tacotron reads: letters or phonemes, kept as code points so that the column suits any alphabet."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from legato.settings import Settings
from legato.task import Column
from legato.text import cleaning
from legato.text.phonemes import espeak_version, phonemes

END = "\x03"  # closes every text, and gives attention a place to arrive


class SpellingSettings(Settings):
    language: str = Field("en", description="for numbers, abbreviations and phonemes")
    expand: bool = Field(True, description="spell out numbers and abbreviations")
    phonemes: bool = Field(False, description="from eSpeak NG, in place of letters")

    def spell(self, texts: Sequence[str]) -> list[str]:
        cleaned = [cleaning.clean(text, self.language if self.expand else None) for text in texts]
        spoken = [text if cleaning.is_speakable(text) else "" for text in cleaned]
        return [text + END for text in (phonemes(spoken, self.language) if self.phonemes else spoken)]

    def column(self) -> Column:
        tools = [cleaning.VERSION, espeak_version() if self.phonemes else None]
        return Column(
            lambda clips: [code_points(text) for text in self.spell([clip.text for clip in clips])],
            [self.model_dump(), tools],
            parallel=True,
        )


def code_points(text: str) -> np.ndarray:
    return np.array([ord(symbol) for symbol in text], np.int32)
