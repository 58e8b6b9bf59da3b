"""A tokenizer from an older trainer's own list: an alphabet, or wav2letter's tokens with their lexicon."""

import json
from collections.abc import Mapping, Sequence

from legato.text.normalise import normalise
from legato.text.tokenizers import BLANK, Tokenizer


class Symbols(Tokenizer):
    """Each class has one or more spellings, of any length; the first is the one that is written out.

    A word in the lexicon is spelt as it says. Any other is cut into the longest symbols that fit.
    """

    filename = "symbols.json"

    def __init__(
        self,
        classes: Sequence[Sequence[str]],
        boundary: str = " ",
        lexicon: Mapping[str, Sequence[str]] | None = None,
        lowercase: bool = True,
    ) -> None:
        saved = {"classes": classes, "boundary": boundary, "lexicon": lexicon or {}}
        super().__init__(json.dumps(saved, ensure_ascii=False).encode(), lowercase)
        self._written, self._boundary = ["", *(spellings[0] for spellings in classes)], boundary
        self._tokens = {symbol: token for token, spellings in enumerate(classes, 1) for symbol in spellings}
        self._lexicon, self._longest = lexicon or {}, max(map(len, self._tokens))
        self.size = len(self._written)

    def _spell(self, text: str) -> list[str]:
        symbols: list[str] = []
        for number, word in enumerate(self.normalise(text).split()):
            if word in self._lexicon:
                symbols += self._lexicon[word]
            elif self._boundary == "|":  # wav2letter's letters end each word with it
                symbols += self._cut(word + "|")
            else:  # its word pieces start each word with "_"; an alphabet has spaces between words
                symbols += self._cut(self._boundary + word if number or self._boundary == "_" else word)
        return symbols

    def _cut(self, word: str) -> list[str]:
        symbols = []
        while word:
            size = next(
                (n for n in range(min(self._longest, len(word)), 1, -1) if word[:n] in self._tokens), 1
            )
            symbols.append(word[:size])
            word = word[size:]
        return symbols

    def encode(self, text: str) -> list[int]:
        return [self._tokens.get(symbol, BLANK) for symbol in self._spell(text)]

    def unknown(self, text: str) -> list[str]:
        return [symbol for symbol in self._spell(text) if symbol not in self._tokens]

    def decode(self, tokens: Sequence[int]) -> str:
        return normalise("".join(self._written[token] for token in tokens).replace(self._boundary, " "))
