"""What every reader yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from legato.errors import LegatoError


@dataclass(frozen=True, slots=True)
class Row:
    """One clip as a corpus describes it. `file` and `line` say where, for messages."""

    file: Path
    line: int
    id: str
    audio: Path
    text: str
    speaker: str | None = None
    start: float = 0.0
    seconds: float | None = None  # of a segment; None runs to the end of the recording

    def rejected(self, reason: str) -> "Rejected":
        return Rejected(self.file, self.line, reason, str(self.audio))


@dataclass(frozen=True, slots=True)
class Rejected:
    """A line that gives no usable clip. Reasons are fixed phrases, so that they can be counted."""

    file: Path
    line: int
    reason: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.reason}" + (f" ({self.detail})" if self.detail else "")


def numbered_lines(path: Path) -> Iterator[tuple[int, str] | Rejected]:
    """The lines of a UTF-8 file that are not blank, stripped and numbered from 1."""
    try:
        with path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                try:
                    line = raw.decode("utf-8-sig").strip()
                except UnicodeDecodeError:
                    yield Rejected(path, number, "line is not UTF-8")
                    continue
                if line:
                    yield number, line
    except OSError as error:
        raise LegatoError(f"Cannot read {path}: {error.strerror}.") from error
