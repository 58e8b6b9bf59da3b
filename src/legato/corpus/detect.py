"""Tells a corpus's format from its content, and finds the files to read in a folder."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Protocol

from legato.corpus import limits
from legato.corpus.compression import first_bytes
from legato.corpus.formats import (
    audiofolder,
    common_voice,
    coqui_stt,
    coqui_tts,
    folder,
    jsonl,
    kaldi,
    lhotse,
    librispeech,
    ljspeech,
    nemo,
    parquet,
    table,
    tensorflowasr,
    wav2letter,
    webdataset,
)
from legato.corpus.lines import first_lines
from legato.corpus.paths import PROSE, files_under, is_audio_name
from legato.corpus.rows import Rows
from legato.corpus.source import Corpus, Reading
from legato.corpus.splits import of_split, splits_in
from legato.errors import LegatoError, suggestion
from legato.progress import note_once


class Format(Protocol):
    """What the module of each format provides. It may also name its `VOCABULARY` and `LEXICON` files."""

    NAME: str

    def matches(self, path: Path, reading: Reading) -> bool: ...

    def read(self, path: Path, reading: Reading) -> Rows: ...


# The first that matches a file wins, so the specific come before the general.
FILE_FORMATS: list[Format] = [kaldi, librispeech, webdataset, audiofolder, parquet, lhotse, nemo, jsonl]
FILE_FORMATS += [wav2letter, common_voice, coqui_stt, coqui_tts, tensorflowasr, ljspeech, table]
FORMATS: dict[str, Format] = {known.NAME: known for known in FILE_FORMATS} | {folder.NAME: folder}
MANIFEST = re.compile(r"\.(csv|tsv|lst|list|txt|jsonl?|ya?ml)(\.gz)?$", re.IGNORECASE)
SHARD = re.compile(r"\.(parquet|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
BRACES = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}|\{([^{}]*,[^{}]*)\}")
MISSES = 100  # files that list no clips, after which the other .txt and .json files are taken to be the same


@dataclass(frozen=True)
class Part:
    """A file or folder that one reader takes."""

    format: Format
    path: Path
    reading: Reading

    def rows(self, skim: bool) -> Rows:
        return self.format.read(self.path, replace(self.reading, skim=skim))


def detect(corpus: Corpus) -> list[Part]:
    if corpus.format is not None and corpus.format not in FORMATS:
        raise LegatoError(f"Unknown --format {corpus.format!r}. {suggestion(corpus.format, FORMATS)}")
    if corpus.audio_root is not None and not Path(corpus.audio_root).expanduser().is_dir():
        raise LegatoError(f"The --audio-root {corpus.audio_root} is not a folder. Check the path.")
    written, split = str(corpus), None
    if written.startswith(webdataset.PIPE):
        return [
            Part(webdataset, Path("pipe"), Reading(replace(corpus, path=one))) for one in _expand(written)
        ]
    try:
        if "#" in written and not os.path.lexists(written):
            written, _, split = written.rpartition("#")
        names = [written] if os.path.lexists(written) else _expand(written)
        return [part for name in names for part in _parts(Path(name), Reading(corpus, split))]
    except OSError as error:
        raise LegatoError(f"Cannot read {error.filename or written}: {error.strerror}.") from error


def _expand(pattern: str) -> list[str]:
    """`s-{000..127}.tar` and `{a,b}.tar`, as a shell would."""

    def names(text: str) -> Iterator[str]:
        if (found := BRACES.search(text)) is None:
            yield text
            return
        first, last, listed = found.groups()
        numbers = () if listed else (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
        for word in listed.split(",") if listed else numbers:
            yield from (text[: found.start()] + word + rest for rest in names(text[found.end() :]))

    if (
        pattern.count("{") > 8
        or len(expanded := list(islice(names(pattern), limits.SHARDS + 1))) > limits.SHARDS
    ):
        raise LegatoError(f"{pattern} names more than {limits.SHARDS:,} files, which is the limit.")
    return expanded or [pattern]


def _parts(path: Path, reading: Reading) -> list[Part]:
    if not path.exists():
        raise LegatoError(f"{path} does not exist. Check the path.")
    # Only the folder is resolved: a file may be a link into a cache, far from its audio.
    real = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if path.is_dir():
        return _in_folder(path, real, reading)
    if (
        not path.is_file()
        or (found := FORMATS.get(reading.corpus.format or "") or _format(real, reading)) is None
    ):
        raise LegatoError(_why_not(path, reading))
    if reading.split is not None and found in (kaldi, librispeech, webdataset, lhotse, wav2letter):
        raise LegatoError(f"{path} has no splits, so #{reading.split} picks nothing. Drop it.")
    return [Part(found, real, reading)]


def _format(file: Path, reading: Reading) -> Format | None:
    return next((known for known in FILE_FORMATS if known.matches(file, reading)), None)


def _in_folder(given: Path, path: Path, reading: Reading) -> list[Part]:
    """A split is picked by the names of files and folders, so the readers are not asked for it."""
    chosen, split, plain = reading.corpus.format, reading.split, replace(reading, split=None)

    def whole(found: Format) -> list[Part]:
        children = [child for child in sorted(path.iterdir()) if child.is_dir()]
        if split is None and len(several := splits_in(children, path)) > 1:
            note_once(
                f"All splits of {given} ({', '.join(several)}) are read. To pick one: '{given}#{several[0]}'."
            )
        return [Part(found, one, plain) for one in (of_split(children, path, split) if split else [path])]

    if chosen in (kaldi.NAME, librispeech.NAME, folder.NAME):
        return whole(FORMATS[chosen])
    if kaldi.matches(path, plain):
        return whole(kaldi)
    if manifests := _manifests(path, plain):
        return _pick(given, path, manifests, reading)
    files = [at / name for at, names in files_under(path) for name in names if _is_part(name)]
    if any(file.name.endswith(librispeech.SUFFIX) for file in files):
        return whole(librispeech)
    metadata = [file for file in files if file.name in (*audiofolder.FILES, "wav.scp")]
    homes = {file.parent for file in metadata}  # below a Kaldi directory lie its copies, split for jobs
    metadata = [file for file in metadata if homes.isdisjoint(file.parent.parents)]
    if metadata or (files and not folder.has_transcripts(path)):
        return [part for file in of_split(metadata or files, path, split) for part in _parts(file, plain)]
    if folder.matches(path, plain):
        return whole(folder)
    raise LegatoError(_why_not(given, reading))


def _is_part(name: str) -> bool:
    return (
        name in (*audiofolder.FILES, "wav.scp")
        or name.endswith(librispeech.SUFFIX)
        or bool(SHARD.search(name))
    )


def _manifests(path: Path, reading: Reading) -> dict[Path, Format]:
    """The lists of clips at the top of a folder."""
    names = next(files_under(path), (path, []))[1]
    beside_audio = {name.partition(".")[0] for name in names if is_audio_name(name)}
    found: dict[Path, Format] = {}
    misses = 0
    for file in (path / name for name in names if MANIFEST.search(name)):
        sidecar = file.suffix.lower() in (".txt", ".json") and (
            file.name.partition(".")[0] in beside_audio or misses > MISSES
        )
        known = None if sidecar or PROSE.match(file.name) else _format(file, reading)
        misses += known is None
        # LibriSpeech's own SPEAKERS.TXT has pipes too.
        if known not in (None, librispeech) and not (known is ljspeech and file.suffix == ".TXT"):
            assert known is not None
            found[file] = FORMATS.get(reading.corpus.format or "", known)
    kinds = {file: lhotse.kind(file) for file, known in found.items() if known is lhotse}
    best = next((kind for kind in ("cuts", "supervisions") if kind in kinds.values()), "recordings")
    return {file: known for file, known in found.items() if kinds.get(file, best) == best}


def _pick(given: Path, path: Path, manifests: dict[Path, Format], reading: Reading) -> list[Part]:
    if len(manifests) == 1 and next(iter(manifests.values())) in (common_voice, table, jsonl):
        return [Part(known, file, reading) for file, known in manifests.items()]  # it may have a split column
    files = list(manifests) if reading.split is None else of_split(list(manifests), path, reading.split)
    if len({re.sub(r"[._-]\d{3,}", "", file.name) for file in files}) > 1:  # numbered shards belong together
        listed = ", ".join(file.name for file in files[:12])
        raise LegatoError(f"{given} holds several lists of clips. Name one of them: {listed}.")
    return [Part(manifests[file], file, replace(reading, split=None)) for file in files]


def _why_not(path: Path, reading: Reading) -> str:
    if not (path.is_dir() or path.is_file()):
        return f"{path} is a pipe or a device, and a corpus is read more than once. Save it to a file."
    if not (any(path.iterdir()) if path.is_dir() else first_bytes(path).strip(b" \t\r\n\xef\xbb\xbf")):
        return f"{path} is empty. Give a store or a corpus."
    if first_bytes(path, 4) == b"PK\x03\x04":
        return f"{path} is a ZIP archive or a workbook. Unpack it, or save the sheet as CSV."
    if is_audio_name(path.name):
        return f"{path} is one recording, not a corpus. Give its folder, or a manifest that lists it."
    lines = first_lines(path, reading, 1)
    start = f" It starts with {lines[0][1][:80]!r}, and names no audio files." if lines else ""
    return f"{path} is not a corpus that Legato reads.{start} The formats are {', '.join(sorted(FORMATS))}."
