"""Any recording as mono samples at one rate, in memory that does not grow with its length."""

import wave
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import soxr

from legato.corpus import limits
from legato.corpus.decoders import TRUNCATED, UNDECODABLE, AudioError, decode
from legato.corpus.rows import Recording
from legato.files import atomic
from legato.progress import log

Span = tuple[int, int | None]  # first sample, and the one after the last; None runs to the end


def stream(path: Path, rate: int) -> Iterator[np.ndarray]:
    """The file's samples as float32, with the channels averaged. One that was cut short gets a warning."""
    try:
        yield from map(_to_float, _mono(Recording(path), rate))
    except AudioError as error:
        if error.reason != TRUNCATED:
            raise
        log.warning(str(error))


def resample(samples: np.ndarray, native: int, rate: int) -> np.ndarray:
    return samples if native == rate else soxr.resample(samples, native, rate)


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    with atomic(path) as temporary, temporary.open("wb") as file, wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, len(samples), "NONE", ""))
        writer.writeframes(_to_pcm(samples).tobytes())


def read_spans(
    recording: Recording, rate: int, spans: Sequence[Span], seek: bool = False
) -> Iterator[tuple[int, np.ndarray | AudioError]]:
    """The number and 16-bit samples of each span, as soon as one pass over the recording has them.

    Spans that end before a fault are unharmed by it. `seek` skips to shortly before the first span, which may
    change the last bit of resampled audio.
    """
    waiting = deque(sorted(range(len(spans)), key=lambda number: spans[number][0]))
    skip = max(0, spans[waiting[0]][0] // rate - 1) if seek and recording.speed == 1 else 0
    position, longest = skip * rate, limits.CLIP_SECONDS * rate
    begun: dict[int, list[np.ndarray]] = {}
    try:
        for block in map(_to_pcm, _mono(recording, rate, skip)):
            end = position + len(block)
            while waiting and spans[waiting[0]][0] < end:
                begun[waiting.popleft()] = []
            for number in list(begun):
                start, stop = spans[number]
                begun[number].append(
                    block[max(0, start - position) : None if stop is None else stop - position]
                )
                if (end if stop is None else stop) - start > longest:
                    del begun[number]
                    yield number, AudioError(recording, "clip is too long", f"over {limits.CLIP_SECONDS} s")
                elif stop is not None and stop <= end:
                    yield number, _joined(begun.pop(number))
            position = end
            if not (waiting or begun):
                return
    except AudioError as error:
        yield from ((number, error) for number in chain(begun, waiting))
    else:
        yield from ((number, _joined(begun.get(number, []))) for number in chain(begun, waiting))


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, np.int16), *parts])


def _to_pcm(samples: np.ndarray) -> np.ndarray:
    if samples.dtype == np.int16:
        return samples
    scaled = samples * np.float32(32768)
    return np.rint(scaled.clip(-32768, 32767, out=scaled), out=scaled).astype(np.int16)


def _to_float(samples: np.ndarray) -> np.ndarray:
    return samples.astype(np.float32) * np.float32(1 / 32768) if samples.dtype == np.int16 else samples


def _mono(recording: Recording, rate: int, skip: int = 0) -> Iterator[np.ndarray]:
    """Blocks stay int16 where nothing has to change them, which is the usual case and the fastest."""
    decoded = decode(recording, skip)
    if (first := next(decoded, None)) is None:
        return
    if not limits.LOWEST_RATE <= (native := first[1]) <= 2 * limits.HIGHEST_RATE:
        raise AudioError(recording, UNDECODABLE, f"its header gives a rate of {native} Hz")
    blocks: Iterable[np.ndarray] = (_mix(block, recording) for block, _ in chain([first], decoded))
    current = native * recording.speed
    if recording.through_rate is not None and recording.through_rate < min(current, rate):
        blocks, current = _resampled(blocks, current, recording.through_rate), recording.through_rate
    yield from blocks if current == rate else _resampled(blocks, current, rate)


def _mix(block: np.ndarray, recording: Recording) -> np.ndarray:
    if max(recording.channels, default=0) >= block.shape[1]:
        raise AudioError(recording, "audio lacks the channel", f"it has {block.shape[1]}")
    if block.dtype != np.int16 and not np.isfinite(block).all():
        raise AudioError(recording, "audio has NaN or infinite samples")
    first, *others = (block[:, channel] for channel in recording.channels or range(block.shape[1]))
    if not others and recording.gain == 1:
        return np.ascontiguousarray(first)
    return sum(map(_to_float, others), _to_float(first)) * np.float32(recording.gain / (1 + len(others)))


def _resampled(blocks: Iterable[np.ndarray], native: float, rate: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(native, rate, 1, dtype="float32")
    yield from (resampler.resample_chunk(_to_float(block)) for block in blocks)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
