"""A folder of audio with a `.txt` or `.lab` beside each file, or with none at all, as for noises."""

import re
from pathlib import Path

from legato.corpus.lines import whole_text
from legato.corpus.paths import PROSE, files_under, is_audio_name, stem
from legato.corpus.rows import Recording, Rejected, Row, Rows
from legato.corpus.source import Reading
from legato.errors import LegatoError

NAME = "folder"
ENDINGS = ".normalized.txt", ".txt", ".lab", ".original.txt"  # the best first


def matches(path: Path, reading: Reading) -> bool:
    return any(is_audio_name(name) for _, names in files_under(path) for name in names)


def has_transcripts(path: Path) -> bool:
    return any(text for _, names in files_under(path) for _, text in _pairs(names))


def read(path: Path, reading: Reading) -> Rows:
    transcribed = has_transcripts(path)
    for folder, names in files_under(path):
        if transcribed:
            yield from (
                Rejected(folder / name, 1, "audio file not found", f"beside {name}")
                for name in _orphans(names)
            )
        for name, text in _pairs(names):
            audio = folder / name
            if text is None and transcribed:
                yield Rejected(audio, 1, "no transcript", f"no .txt or .lab beside {name}")
                continue
            try:
                words = _words(whole_text(folder / text, reading)) if text else ""
                yield Row(folder / (text or name), 1, stem(name), Recording(audio), words)
            except LegatoError as error:
                yield Rejected(folder / (text or name), 1, "transcript cannot be read", str(error))


def _words(content: str) -> str:
    """TIMIT and HTK put a start and an end before the words of each line."""
    timed = [
        re.fullmatch(r"\d+\s+\d{4,}\s+(.+)", line.strip()) for line in content.splitlines() if line.strip()
    ]
    if content.lstrip().startswith(("0 ", "0\t")) and all(timed):
        content = " ".join(found[1] for found in timed if found)
    return " ".join(content.split())


def _orphans(names: list[str]) -> list[str]:
    """Transcripts that have lost their audio."""
    owned = {
        (base + ending).lower()
        for name in names
        if is_audio_name(name)
        for base in (stem(name), name)
        for ending in ENDINGS
    }
    return [
        name
        for name in names
        if name.lower().endswith(ENDINGS) and name.lower() not in owned and not PROSE.match(name)
    ]


def _pairs(names: list[str]) -> list[tuple[str, str | None]]:
    """Each audio file, and its transcript's file."""
    exact, folded = set(names), {name.lower(): name for name in names}

    def transcript(audio: str) -> str | None:
        wanted = [base + ending for base in (stem(audio), audio) for ending in ENDINGS]
        return next(
            (name if name in exact else folded[name.lower()] for name in wanted if name.lower() in folded),
            None,
        )

    return [(name, transcript(name)) for name in names if is_audio_name(name)]
