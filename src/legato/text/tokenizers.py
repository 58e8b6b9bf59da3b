"""Character and SentencePiece tokenizers.

Token 0 belongs to no symbol. Models use it as the blank, and `encode` gives it for a symbol that the
tokenizer lacks, so that such clips can be found.
"""

import hashlib
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import sentencepiece
from pydantic import Field

from legato.errors import LegatoError
from legato.files import atomic
from legato.settings import Settings
from legato.text.normalise import normalise

BLANK = 0
MOST_SENTENCES = 1_000_000  # SentencePiece learns nothing more from a larger sample, and slows down


class TextSettings(Settings):
    tokenizer: Literal["characters", "sentencepiece"] = "characters"
    pieces: int = Field(1024, ge=2, description="SentencePiece's vocabulary; a small corpus yields fewer")
    algorithm: Literal["unigram", "bpe"] = "unigram"
    file: str | None = Field(None, description="a SentencePiece model or an alphabet to use instead")
    lowercase: bool = True


class Tokenizer(ABC):
    filename: str
    size: int  # tokens, the blank included

    def __init__(self, content: bytes, lowercase: bool) -> None:
        self.content, self.lowercase = content, lowercase

    def normalise(self, text: str) -> str:
        return normalise(text, self.lowercase)

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.content + bytes([self.lowercase])).hexdigest()[:16]

    def save(self, folder: Path) -> None:
        with atomic(folder / self.filename) as temporary:
            temporary.write_bytes(self.content)


class Characters(Tokenizer):
    filename = "alphabet.json"

    def __init__(self, symbols: Sequence[str], lowercase: bool = True) -> None:
        super().__init__(json.dumps(list(symbols), ensure_ascii=False).encode(), lowercase)
        self._symbols = ["", *symbols]
        self._tokens = {symbol: token for token, symbol in enumerate(self._symbols)}
        self.size = len(self._symbols)

    def encode(self, text: str) -> list[int]:
        return [self._tokens.get(symbol, BLANK) for symbol in self.normalise(text)]

    def decode(self, tokens: Sequence[int]) -> str:
        return normalise("".join(self._symbols[token] for token in tokens))


class Pieces(Tokenizer):
    filename = "pieces.model"

    def __init__(self, model: bytes, lowercase: bool = True) -> None:
        super().__init__(model, lowercase)
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
        self._unknown = self._pieces.unk_id()
        self.size = self._pieces.get_piece_size()

    def _swap(self, number: int) -> int:
        """The unknown piece trades places with piece 0, so that it is the blank whatever the model."""
        return BLANK if number == self._unknown else self._unknown if number == BLANK else number

    def encode(self, text: str) -> list[int]:
        return [self._swap(piece) for piece in self._pieces.encode(self.normalise(text))]

    def decode(self, tokens: Sequence[int]) -> str:
        return normalise(self._pieces.decode([self._swap(token) for token in tokens if token != BLANK]))


def make_tokenizer(settings: TextSettings, texts: Iterable[str]) -> Tokenizer:
    """The tokenizer in `settings.file`, or else one learnt from `texts`."""
    if settings.file:
        return read_tokenizer(Path(settings.file).expanduser(), settings.lowercase)
    sentences = [clean for text in texts if (clean := normalise(text, settings.lowercase))]
    if not sentences:
        raise LegatoError("No clip of the training corpus has a transcript, so there is nothing to learn.")
    alphabet = sorted({symbol for sentence in sentences for symbol in sentence})
    if settings.tokenizer == "characters":
        return Characters(alphabet, settings.lowercase)
    return Pieces(_learn_pieces(sentences, alphabet, settings), settings.lowercase)


def _learn_pieces(sentences: list[str], alphabet: list[str], settings: TextSettings) -> bytes:
    sample = sentences[:: -(-len(sentences) // MOST_SENTENCES)]
    unsampled = sorted(set(alphabet).difference(*sample))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sample + unsampled),
        model_writer=model,
        model_type=settings.algorithm,
        # Every symbol needs a piece, as do the word boundary and the unknown piece.
        vocab_size=max(settings.pieces, len({*alphabet, " "}) + 1),
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=2**16,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,  # the result depends on the number of threads
        minloglevel=2,
    )
    return model.getvalue()


def read_tokenizer(path: Path, lowercase: bool) -> Tokenizer:
    """Read a SentencePiece model, a JSON list of symbols, or a text file with one symbol per line."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise LegatoError(f"Cannot read the tokenizer {path}: {error.strerror}.") from error
    try:
        if path.suffix == ".model" or b"\x00" in content:
            return Pieces(content, lowercase)
        text = content.decode("utf-8-sig")
        symbols = json.loads(text) if path.suffix == ".json" else _alphabet_lines(text)
    except (RuntimeError, ValueError) as error:
        raise LegatoError(f"{path} is neither a SentencePiece model nor an alphabet in UTF-8.") from error
    _check_alphabet(path, symbols)
    return Characters(symbols, lowercase)


def _alphabet_lines(text: str) -> list[str]:
    # Lines are not stripped: the one that holds a single space is the space.
    lines = [line for line in text.splitlines() if line and not line.startswith("#")]
    return ["#" if line == "\\#" else line for line in lines]


def _check_alphabet(path: Path, symbols: object) -> None:
    if not isinstance(symbols, list) or not symbols:
        raise LegatoError(f"The alphabet {path} lists no symbols.")
    for position, symbol in enumerate(symbols):
        if not isinstance(symbol, str) or len(symbol) != 1:
            raise LegatoError(f"The alphabet {path} has {symbol!r}; each symbol must be one character.")
        if symbols.index(symbol) != position:
            raise LegatoError(f"The alphabet {path} lists {symbol!r} twice.")


def saved_tokenizer(folder: Path, lowercase: bool) -> Tokenizer:
    for name in Characters.filename, Pieces.filename:
        if (folder / name).exists():
            return read_tokenizer(folder / name, lowercase)
    raise LegatoError(f"{folder} has lost its tokenizer ({Characters.filename} or {Pieces.filename}).")
