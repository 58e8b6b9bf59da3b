"""Any JSON lines or JSON array, with keys that are known by name or named by the user."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from legato.corpus.documents import Record, first_keys, records
from legato.corpus.fields import build_row, consumed, extra_of, in_split, recognise, require, text_of
from legato.corpus.paths import Locator
from legato.corpus.rows import BadRow, Recording, Rejected, Rows
from legato.corpus.source import Reading
from legato.progress import note_once

NAME = "jsonl"

Resolve = Callable[[Record, dict[str, Any]], Recording]  # from a record and its fields, which it may change


def matches(path: Path, reading: Reading) -> bool:
    return bool(first_keys(path))


def read(path: Path, reading: Reading) -> Rows:
    keys, locate = first_keys(path), Locator(path, reading)
    require(recognise(keys, reading), keys, path, reading)

    def resolve(_: Record, fields: dict[str, Any]) -> Recording:
        if isinstance(audio := fields.get("audio"), dict):  # as `datasets` exports it
            fields["audio"] = audio.get("path")
        return Recording(locate(text_of(fields.get("audio"), "audio path")))

    return read_records(path, reading, resolve)


def read_records(path: Path, reading: Reading, resolve: Resolve) -> Rows:
    @lru_cache(64)
    def roles(keys: tuple[str, ...]) -> dict[str, str]:
        return {role: keys[position] for role, position in recognise(keys, reading).items()}

    first = None
    for entry in records(path, reading):
        if isinstance(entry, Rejected):
            yield entry
            continue
        line, record = entry
        fields = {role: record[key] for role, key in roles(tuple(record)).items()}
        fields["extra"] = extra_of(record, consumed(roles(tuple(record))))
        if reading.split is None and (split := fields.get("split")) != (first := first or split):
            note_once(f"All splits of {path} are read. To pick one, end the path with #train or the like.")
        try:
            if in_split(fields, reading):
                yield build_row(path, line, fields, resolve(record, fields))
        except BadRow as error:
            yield error.at(path, line)
