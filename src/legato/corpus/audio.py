"""Decodes any audio file to mono blocks at one rate, in memory that does not grow with the file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile
import soxr

from legato.errors import LegatoError

BLOCK = 2**19
UNKNOWN_LENGTH = 2**62  # libsndfile reports more frames than this when the header gives no length

Blocks = Iterator[tuple[np.ndarray, int]]


class AudioError(LegatoError):
    """A file that gives no audio. `reason` is a fixed phrase, so that it can be counted."""

    def __init__(self, path: Path, reason: str, detail: str = "") -> None:
        self.reason, self.detail = reason, f"{path}: {detail}" if detail else str(path)
        super().__init__(f"{reason.capitalize()}: {self.detail}")


def stream(path: Path, rate: int) -> Iterator[np.ndarray]:
    """The file's samples as float32, with the channels averaged."""
    resampler = None
    for block, native in _decode(path):
        if not np.isfinite(block).all():
            raise AudioError(path, "audio has NaN or infinite samples")
        if native != rate and resampler is None:
            resampler = soxr.ResampleStream(native, rate, 1, dtype="float32")
        yield block if resampler is None else resampler.resample_chunk(block)
    if resampler is not None:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def resample(samples: np.ndarray, native: int, rate: int) -> np.ndarray:
    return samples if native == rate else soxr.resample(samples, native, rate)


def read_spans(path: Path, rate: int, spans: Sequence[tuple[int, int | None]]) -> list[np.ndarray]:
    """16-bit samples from `start` to `stop` (None for the end) of each span, in one pass over the file."""
    parts: list[list[np.ndarray]] = [[np.zeros(0, np.int16)] for _ in spans]
    starts = np.array([start for start, _ in spans])
    stops = np.array([UNKNOWN_LENGTH if stop is None else stop for _, stop in spans])
    position = 0
    for block in stream(path, rate):
        for span in np.flatnonzero((starts < position + len(block)) & (stops > position)):
            parts[span].append(_to_pcm(block[max(0, starts[span] - position) : stops[span] - position]))
        position += len(block)
        if position >= stops.max():
            break
    return [np.concatenate(pieces) for pieces in parts]


def _to_pcm(samples: np.ndarray) -> np.ndarray:
    return np.rint(samples * 32768).clip(-32768, 32767).astype(np.int16)


def _decode(path: Path) -> Blocks:
    """libsndfile is the faster decoder; FFmpeg takes the containers and headers that it gets wrong."""
    if not path.is_file():
        raise AudioError(path, "audio file not found")
    try:
        file = soundfile.SoundFile(path)
    except (soundfile.SoundFileError, TypeError):  # TypeError: a .raw file, which has no header
        yield from _decode_with_ffmpeg(path)
        return
    with file:
        # For an MP3 without a length header libsndfile stops at its own estimate.
        trusted = file.format != "MP3" and 0 < file.frames < UNKNOWN_LENGTH
        yield from _decode_with_libsndfile(path, file) if trusted else _decode_with_ffmpeg(path)


def _decode_with_libsndfile(path: Path, file: soundfile.SoundFile) -> Blocks:
    try:
        while len(block := file.read(BLOCK, dtype="float32")):
            yield block if block.ndim == 1 else block.mean(axis=1), file.samplerate
    except soundfile.SoundFileError as error:
        raise AudioError(path, "audio cannot be decoded", str(error)) from error


def _decode_with_ffmpeg(path: Path) -> Blocks:
    import av  # slow to import, and most corpora never need it

    try:
        # A playlist posing as audio must not make FFmpeg open other files or the network.
        with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            if not container.streams.audio:
                raise AudioError(path, "audio cannot be decoded", "the file has no audio track")
            to_float = av.AudioResampler(format="fltp", frame_size=BLOCK // 8)
            for frame in container.decode(container.streams.audio[0]):
                frame.pts = None  # gaps in the timestamps must not become gaps in the audio
                yield from ((part.to_ndarray().mean(axis=0), part.rate) for part in to_float.resample(frame))
            yield from ((part.to_ndarray().mean(axis=0), part.rate) for part in to_float.resample(None))
    except (av.FFmpegError, OSError, ValueError) as error:
        detail = getattr(error, "strerror", None) or str(error)
        raise AudioError(path, "audio cannot be decoded", detail) from error
