"""NeMo manifests: one JSON object per line."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from legato.corpus.rows import Rejected, Row, numbered_lines

NAME = "nemo"
DESCRIPTION = 'a NeMo manifest (JSON lines with "audio_filepath" and "text")'


def matches(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(2**16)
    return b'"audio_filepath"' in head or b'"audio_filename"' in head


def read(path: Path) -> Iterator[Row | Rejected]:
    for entry in numbered_lines(path):
        yield entry if isinstance(entry, Rejected) else _parse(path, *entry)


def _parse(path: Path, number: int, line: str) -> Row | Rejected:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        return Rejected(path, number, "line is not JSON", str(error))
    try:
        return _row(path, number, fields)
    except (ValueError, OSError) as error:
        return Rejected(path, number, "bad field", str(error))


def _row(path: Path, number: int, fields: Any) -> Row:
    if not isinstance(fields, dict):
        raise ValueError("the line must be a JSON object")
    audio = _locate(path, "audio_filepath", fields.get("audio_filepath", fields.get("audio_filename")))
    name, start, seconds = audio.stem, 0.0, None
    # Only beside an offset does the duration select audio. Elsewhere it is a claim, and decoding decides.
    if fields.get("offset") is not None:
        start, seconds = _seconds(fields, "offset"), _seconds(fields, "duration") or None
        name = f"{name}@{start:.3f}"
    speaker = None if fields.get("speaker") is None else str(fields["speaker"])
    row = Row(
        path, number, str(fields.get("id") or name), audio, _text(path, fields), speaker, start, seconds
    )
    f"{row.id}{row.text}{speaker}".encode()  # JSON can spell lone surrogates, which no file can hold
    return row


def _locate(manifest: Path, key: str, written: object) -> Path:
    """NeMo's releases differ on where relative paths start, so both places are tried."""
    if not isinstance(written, str) or not written or "\0" in written:
        raise ValueError(f'"{key}" must be a path')
    path = Path(os.path.expanduser(written))  # noqa: PTH111 (Path's version raises on an unknown ~name)
    beside = manifest.parent / path
    return path.absolute() if not beside.exists() and path.exists() else beside


def _seconds(fields: dict[str, Any], key: str) -> float:
    value = fields.get(key) or 0
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise ValueError(f'"{key}" must be a number of seconds, not {value!r}')
    return seconds


def _text(manifest: Path, fields: dict[str, Any]) -> str:
    if "text" not in fields and "text_filepath" in fields:
        return _locate(manifest, "text_filepath", fields["text_filepath"]).read_text("utf-8-sig").strip()
    text = fields.get("text", fields.get("normalized_text"))
    if not isinstance(text, str | None):
        raise ValueError(f'"text" must be in quotes, not {text!r}')
    return text or ""
