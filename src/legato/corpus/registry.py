"""The formats, and which of them a file is in."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from legato.corpus.compression import first_bytes
from legato.corpus.formats import (
    arrow,
    audiofolder,
    common_voice,
    coqui_stt,
    coqui_tts,
    fairseq,
    fastspeech2,
    festival,
    fleurs,
    folder,
    jsonl,
    kaldi,
    lhotse,
    librispeech,
    ljspeech,
    mls,
    nemo,
    openslr,
    parquet,
    sovits,
    stm,
    subtitles,
    table,
    tensorflowasr,
    textgrid,
    vctk,
    wav2letter,
    webdataset,
)
from legato.corpus.lines import first_lines
from legato.corpus.paths import is_audio_name
from legato.corpus.rows import Rows
from legato.corpus.sniff import table_of
from legato.corpus.source import Reading
from legato.encoding import encoding_of
from legato.errors import LegatoError


class Format(Protocol):
    """What the module of each format provides. It may also name its `VOCABULARY` and `LEXICON` files."""

    NAME: str

    def matches(self, path: Path, reading: Reading) -> bool: ...

    def read(self, path: Path, reading: Reading) -> Rows: ...


TIMED: list[Format] = [stm, textgrid, subtitles]
CONTAINERS: list[Format] = [webdataset, audiofolder, parquet, arrow]
RECORDS: list[Format] = [lhotse, nemo, jsonl]
LISTS: list[Format] = [fairseq, fleurs, sovits, fastspeech2, openslr, mls, festival]  # without a header
TABLES: list[Format] = [wav2letter, common_voice, coqui_stt, coqui_tts, tensorflowasr, ljspeech, table]
# The first that matches a file wins, so the specific come before the general.
FILE_FORMATS: list[Format] = [kaldi, librispeech, *TIMED, *CONTAINERS, *RECORDS, *LISTS, *TABLES]
FOLDER_FORMATS: list[Format] = [vctk, folder]
FORMATS: dict[str, Format] = {known.NAME: known for known in (*FILE_FORMATS, *FOLDER_FORMATS)}
WITHOUT_SPLITS: list[Format] = [kaldi, librispeech, webdataset, lhotse, wav2letter, vctk, *TIMED, *LISTS]


@dataclass(frozen=True)
class Part:
    """A file or folder that one reader takes."""

    format: Format
    path: Path
    reading: Reading

    def rows(self, skim: bool) -> Rows:
        return self.format.read(self.path, replace(self.reading, skim=skim))


def part_of(path: Path, reading: Reading) -> Part:
    """A file with its reader. Only its folder is resolved: it may be a link into a cache, far from audio."""
    real = path.parent.resolve() / path.name
    found = None
    if path.is_file():
        found = FORMATS.get(reading.corpus.format or "") or format_of(real, reading)
        if found is None and path.suffix == ".txt" and vctk.matches(real, reading):
            found = vctk
    if found is None:
        raise no_corpus(path, reading)
    if reading.split is not None and found in WITHOUT_SPLITS:
        raise LegatoError(f"{path} has no splits, so #{reading.split} picks nothing. Drop it.")
    return Part(found, real, reading)


def format_of(file: Path, reading: Reading) -> Format | None:
    found = next((known for known in FILE_FORMATS if known.matches(file, reading)), None)
    if found is tensorflowasr and not reading.corpus.columns:
        # Without its header, a path and two numbers may as well be a start and an end. `table` asks.
        cells = table_of(file, reading)
        if cells.header is None and cells.holds_quantities(2):
            return table
    return found


def no_corpus(path: Path, reading: Reading) -> LegatoError:
    """The error that says what `path` is instead."""
    return LegatoError(_why_not(path, reading))


def _why_not(path: Path, reading: Reading) -> str:
    if not (path.is_dir() or path.is_file()):
        return f"{path} is a pipe or a device, and a corpus is read more than once. Save it to a file."
    if first_bytes(path, 4) == b"PK\x03\x04":
        return f"{path} is a ZIP archive or a workbook. Unpack it, or save the sheet as CSV."
    lines = [] if is_audio_name(path.name) else first_lines(path, reading, 1)
    if _is_empty(path, lines):
        return f"{path} is empty. Give a store or a corpus."
    if is_audio_name(path.name):
        return f"{path} is one recording, not a corpus. Give its folder, or a manifest that lists it."
    if path.suffix in fairseq.LABELS:
        return f"{path} holds the transcripts of a fairseq list. Give {path.with_suffix('.tsv')}."
    start = f" It starts with {lines[0][1][:80]!r}, and names no audio files." if lines else ""
    return f"{path} is not a corpus that Legato reads.{start} The formats are {', '.join(sorted(FORMATS))}."


def _is_empty(path: Path, lines: list[tuple[int, str]]) -> bool:
    if path.is_dir():
        return not any(path.iterdir())
    head = first_bytes(path)
    return not lines and not head.decode(encoding_of(head, path, "utf-8"), "replace").strip("\ufeff \t\r\n")
