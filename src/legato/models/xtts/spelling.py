"""XTTS's text tokens: byte-pair pieces after a mark of the language, with a token for the space."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from legato.errors import LegatoError
from legato.extras import need
from legato.files import fingerprint
from legato.task import Column
from legato.text import cleaning

MARKS = STOP, UNKNOWN, SPACE, START = "[STOP]", "[UNK]", "[SPACE]", "[START]"


def _mark(language: str) -> str:
    language = language.partition("-")[0].lower()
    return "[zh-cn]" if language == "zh" else f"[{language}]"


class Spelling:
    """`source` is the content of a vocab.json."""

    def __init__(self, source: str, language: str) -> None:
        self.source, self.language = source, language
        self._tokenizer = need("tokenizers", "voices").Tokenizer.from_str(source)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        ids = self._tokenizer.get_vocab()
        self.stop, self.unknown, self.start, self.size = (
            ids[STOP],
            ids[UNKNOWN],
            ids[START],
            max(ids.values()) + 1,
        )
        if _mark(language) not in ids:
            known = sorted(one[1:-1] for one in ids if one[0] + one[-1] == "[]" and one.islower())
            raise LegatoError(
                f"The model's vocabulary lacks the language {language!r}. It has {', '.join(known)}."
            )

    @staticmethod
    def read(path: Path, language: str) -> "Spelling":
        try:
            return Spelling(path.read_text("utf-8"), language)
        except LegatoError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise LegatoError(f"{path} is missing, or is not XTTS's vocabulary: {error}") from error

    @staticmethod
    def learn(texts: Iterable[str], language: str, pieces: int) -> "Spelling":
        library = need("tokenizers", "voices")
        tokenizer = library.Tokenizer(library.models.BPE(unk_token=UNKNOWN))
        tokenizer.pre_tokenizer = library.pre_tokenizers.Whitespace()
        marks = [*MARKS, _mark(language)]
        trainer = library.trainers.BpeTrainer(vocab_size=pieces, special_tokens=marks, show_progress=False)
        tokenizer.train_from_iterator((cleaning.clean(text, language) for text in texts), trainer)
        return Spelling(tokenizer.to_str(), language)

    def tokens(self, texts: Sequence[str]) -> list[np.ndarray]:
        """A text with nothing to say is the language's mark alone."""
        cleaned = (cleaning.clean(text, self.language) for text in texts)
        spoken = (text.replace(" ", SPACE) if cleaning.is_speakable(text) else "" for text in cleaned)
        encoded = self._tokenizer.encode_batch([_mark(self.language) + text for text in spoken])
        return [np.array(one.ids, np.int64) for one in encoded]

    def lacks(self, text: str) -> list[str]:
        return sorted(one for one in set(text) if one.isalnum() and self._tokenizer.token_to_id(one) is None)

    def column(self) -> Column:
        settings = [fingerprint(self.source), self.language, cleaning.VERSION]
        return Column(lambda clips: self.tokens([clip.text for clip in clips]), settings)
