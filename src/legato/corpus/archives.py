"""Reads tar archives where they lie. Nothing is unpacked, so a member's name can reach no file."""

import io
import tarfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO

from legato.corpus.compression import first_bytes, open_bytes
from legato.corpus.paths import is_audio_name, stem
from legato.corpus.rows import BadRow, Recording
from legato.errors import LegatoError


def is_tar(path: Path) -> bool:
    return first_bytes(path, 262)[257:] == b"ustar"


def members(stream: IO[bytes], name: object) -> Iterator[tuple[tarfile.TarInfo, IO[bytes]]]:
    """The files in order; a link is empty. Read each before asking for the next."""
    try:
        with tarfile.open(fileobj=stream, mode="r:" if stream.seekable() else "r|*") as archive:
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                if member.isreg() and not member.issparse() and (file := archive.extractfile(member)):
                    yield member, file
                elif member.islnk() or member.issym() or member.issparse():
                    member.size = 0  # so that it is listed as a clip without content
                    yield member, io.BytesIO()
            # tarfile takes a header that is missing or garbled for the archive's end.
            if stream.seekable() and (stream.seek(archive.offset), stream.read(512))[1] != bytes(512):
                raise tarfile.ReadError("it has no proper end")
    except tarfile.TarError as error:
        raise damaged(name, error) from error


def damaged(name: object, error: Exception) -> LegatoError:
    return LegatoError(f"The archive {name} is damaged or cut short ({error}). Copy it again.")


def member_of(archive: Path, name: str) -> Recording:
    """The audio that a manifest names, with or without its suffix, in an archive that is not compressed."""
    if not archive.is_file():
        raise BadRow(str(archive), "audio file not found")
    if (found := _index(archive, archive.stat().st_mtime_ns).get(stem(name))) is None:
        raise BadRow(f"{name} in {archive}", "audio file not found")
    return found


@lru_cache(8)
def _index(archive: Path, _version: int) -> dict[str, Recording]:
    with open_bytes(archive) as stream:
        if not stream.seekable():
            raise LegatoError(
                f"A manifest cannot point into the compressed {archive}. Decompress it to a tar."
            )
        return {
            stem(member.name): Recording(archive, member.name, member.offset_data, member.size)
            for member, _ in members(stream, archive)
            if is_audio_name(member.name)
        }
