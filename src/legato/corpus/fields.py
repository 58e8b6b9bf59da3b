"""What the columns of a table or the keys of a record mean, and how their values become a row."""

import json
import math
import re
import reprlib
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from legato.corpus.paths import stem
from legato.corpus.rows import BadRow, Recording, Row
from legato.corpus.source import Reading
from legato.corpus.splits import same_split
from legato.errors import LegatoError, suggestion

# For each role, the names that it goes by, the most telling first.
NAMES = {
    "audio": "audio_filepath audio_filename wav_filename audio_file audio_path audio_file_path wav_path "
    "file_name filename file_path filepath audio path wav file clip recording",
    "text": "text transcript transcription sentence normalized_text normalised_text wrd words",
    "speaker": "speaker speaker_id speaker_name client_id spk_id spk",
    "id": "id utterance_id utt_id",
    "start": "offset start start_time start_seconds start_sec start_s begin begin_time",
    "end": "end end_time end_seconds end_sec end_s stop stop_time",
    "duration": "duration duration_s duration_sec duration_seconds seconds dur length",
    "start_ms": "start_ms offset_ms",
    "end_ms": "end_ms",
    "duration_ms": "duration_ms",
    "split": "split",
}
TIMES = "start", "end", "duration", "start_ms", "end_ms", "duration_ms"
NUMBER = re.compile(r"[+-]?(\d[\d.,:' \xa0\u202f]*|[.,]\d+)([eE][+-]?\d+)?")
THOUSANDS_OR_DECIMAL = re.compile(r"[1-9]\d{0,2},\d{3}")

Fields = Mapping[str, Any]  # by role


def plain(name: str) -> str:
    """`Wav Filename`, `wavFilename` and `wav-filename ` are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


KNOWN = {role: [plain(name) for name in names.split()] for role, names in NAMES.items()}


def recognise(names: Sequence[str], reading: Reading) -> dict[str, int]:
    """The position of each role's column, among those named by the user or known by name."""
    simple, roles = [plain(name) for name in names], {}
    for role, column in reading.corpus.columns.items():
        if role not in NAMES:
            raise LegatoError(f"Unknown role {role!r} in --column. {suggestion(role, NAMES)}")
        if plain(str(column)) in simple and not str(column).isdecimal():
            roles[role] = simple.index(plain(str(column)))
        elif str(column).isdecimal() and 1 <= int(column) <= len(names):
            roles[role] = int(column) - 1
    for role, known in KNOWN.items():
        if role == "audio":
            known = [*known, *(name for name in simple if name.endswith("filename"))]
        free = (simple.index(name) for name in known if name in simple)
        found = next((position for position in free if position not in roles.values()), None)
        if found is not None and role not in reading.corpus.columns:
            roles[role] = found
    return roles


def require(roles: Mapping[str, int], names: Sequence[str], path: Path, reading: Reading) -> None:
    """Refuse columns that leave the audio or the text in doubt."""
    listed = ", ".join(repr(name[:40]) for name in names[:20])
    for role, column in reading.corpus.columns.items():
        if role not in roles:
            raise LegatoError(f"{path} has no column {column!r}. Its columns are {listed}.")
    for role in "audio", "text":
        if role not in roles:
            raise LegatoError(
                f"{path} has no column that is known to hold the {role}. Its columns are {listed}. "
                f"Name one with --column {role}=NAME."
                + " In a corpus of labels, any will do."
                * (role == "text")
            )
        name = plain(names[roles[role]])
        if name and role not in reading.corpus.columns and [plain(other) for other in names].count(name) > 1:
            raise LegatoError(
                f"{path} has two columns called {names[roles[role]]!r}. Pick one with --column {role}=NUMBER."
            )


def text_of(value: Any, what: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for nothing
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise BadRow(f"the {what} must be text, not {reprlib.repr(value)}")
    return str(value).strip()


def seconds_of(value: Any, what: str, decimal_comma: bool = False) -> float | None:
    """A time as people write it: 61.5, 61,5, 1:01.5 or 1,061.5. None if it is empty."""
    written = "" if value is None else str(value).strip() if isinstance(value, str | int | float) else "?"
    if not written:
        return None
    if not decimal_comma and THOUSANDS_OR_DECIMAL.fullmatch(written):
        raise BadRow(f"in the {what} {written!r}, the comma may mark decimals or thousands; write a point")
    try:
        parts = [float(part) for part in _with_point(written).split(":")]
        seconds = sum(part * 60**place for place, part in enumerate(reversed(parts)))
    except (ValueError, OverflowError):
        seconds = math.nan
    if not abs(seconds) < 1e9:
        raise BadRow(f"the {what} must be a number, not {reprlib.repr(value)}")
    return seconds


def _with_point(written: str) -> str:
    written = re.sub(r"[' \xa0\u202f]", "", written)
    if written.rfind(",") > written.rfind(".") and written.count(",") == 1:
        return written.replace(".", "").replace(",", ".")
    return written.replace(",", "")


def claimed(value: Any, scale: float = 1.0) -> float | None:
    """A stated length selects nothing, so one that is unreadable loses no clip."""
    try:
        return (seconds_of(value, "duration", decimal_comma=True) or 0) * scale or None
    except BadRow:
        return None


def consumed(columns: Mapping[str, Any]) -> list[Any]:
    """Of the names of these roles' columns, those that are not kept. A label may stand in for the text."""
    return [name for role, name in columns.items() if role != "text" or plain(str(name)) in KNOWN["text"]]


def extra_of(record: Mapping[Any, Any], used: Container[Any]) -> str | None:
    """The fields that play no role, for a task's own columns."""
    others = {str(key): value for key, value in record.items() if key not in used and value not in (None, "")}
    return json.dumps(others, default=str) if others else None


def in_split(fields: Fields, reading: Reading) -> bool:
    return reading.split is None or same_split(str(fields.get("split") or ""), reading.split)


def build_row(file: Path, line: int, fields: Fields, audio: Recording, decimal_comma: bool = False) -> Row:
    """Only beside a start or an end does a duration select audio. Alone it is a claim."""

    def time(role: str) -> float | None:
        if (milliseconds := seconds_of(fields.get(f"{role}_ms"), role, decimal_comma)) is not None:
            return milliseconds / 1000
        return seconds_of(fields.get(role), role, decimal_comma)

    written = fields.get("audio")
    name = stem(written.strip() if isinstance(written, str) else audio.member or audio.path.name)
    start, end, seconds, stated = time("start"), time("end"), None, None
    if start is None and end is None:
        stated = claimed(fields.get("duration")) or claimed(fields.get("duration_ms"), 0.001)
    else:
        start = start or 0.0
        seconds = time("duration") or None if end is None else end - start
        check_segment(start, seconds)
        name = f"{name}@{start:.3f}"
    text, speaker = text_of(fields.get("text"), "text"), text_of(fields.get("speaker"), "speaker")
    name = text_of(fields.get("id"), "id") or name
    return Row(
        file, line, name, audio, text, speaker or None, start or 0.0, seconds, stated, fields.get("extra")
    )


def check_segment(start: float, seconds: float | None) -> None:
    if start < 0:
        raise BadRow(f"the segment starts at {start:g} s, before the recording")
    if seconds is not None and seconds <= 0:
        raise BadRow(f"the segment at {start:g} s does not end after it starts")
