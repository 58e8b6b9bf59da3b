"""LJSpeech and its relatives: two or three columns between pipes, with no header and no quoting."""

from pathlib import Path
from statistics import mean

from rapidfuzz.fuzz import ratio

from legato.corpus.cells import Quoting
from legato.corpus.paths import is_audio_name
from legato.corpus.rows import Rows
from legato.corpus.sniff import Table, roles_of, sniff, table_of
from legato.corpus.source import Reading
from legato.corpus.tables import read_table
from legato.progress import note_once

NAME = "ljspeech"
ALIKE = 60  # per cent; raw and normalised texts differ only where there are numbers and abbreviations


def matches(path: Path, reading: Reading) -> bool:
    if (table := sniff(path, reading)) is None or table.header is not None or table.audio is None:
        return False
    return table.separator == "|" or not any(map(is_audio_name, table.column(table.audio)))


def read(path: Path, reading: Reading) -> Rows:
    table = table_of(path, reading)
    quoting = Quoting.LITERAL if table.separator in "|\t" else Quoting.CSV
    usual = table.audio == 0 and table.header is None and not reading.corpus.columns
    pairs = [(row[1], row[2]) for row in table.sample if len(row) > 2 and row[2]]
    # In a file of two columns, a third is a normalised text only if it looks like one.
    three = pairs and (_alike(pairs) if table.width == 2 else table.width == 3 or not any(table.column(3)))
    roles = _three_columns(table, pairs) if usual and three else roles_of(table, reading)
    return read_table(table, roles, reading, quoting, "wavs", amend=_raw_if_not_normalised)


def _alike(pairs: list[tuple[str, str]]) -> bool:
    return mean(ratio(one.lower(), other.lower()) for one, other in pairs) >= ALIKE


def _three_columns(table: Table, pairs: list[tuple[str, str]]) -> dict[str, int]:
    """After the name come raw and normalised text, a speaker and text (Piper), or text and a speaker."""
    second, third = zip(*pairs, strict=True)
    if not _alike(pairs) and (len(pairs) == len(table.sample) or len(set(second)) < len(second)):
        # Piper's order is the documented one, so the other needs a second column that reads like text.
        wordy = any(" " in cell or not cell.isascii() for cell in second)
        if wordy and _shorter(third, second) and len(set(third)) <= len(set(second)):
            note_once(f"{table.path} is read as id|text|speaker. If that is wrong, give --column text=3.")
            return {"audio": 0, "text": 1, "speaker": 2}
        numerals = all(len(cell) > 1 and cell.isdecimal() for cell in second) and len(set(second)) == len(
            second
        )
        if len(set(second)) < len(set(third)) or (not numerals and not any(" " in cell for cell in second)):
            note_once(f"{table.path} is read as id|speaker|text. If that is wrong, give --column text=2.")
            return {"audio": 0, "speaker": 1, "text": 2}
    return {"audio": 0, "raw": 1, "text": 2}


def _shorter(cells: tuple[str, ...], others: tuple[str, ...]) -> bool:
    return sum(map(len, cells)) < sum(map(len, others)) and all(len(cell.split()) <= 3 for cell in cells)


def _raw_if_not_normalised(fields: dict[str, str]) -> None:
    fields["text"] = fields["text"] or fields.get("raw", "")
