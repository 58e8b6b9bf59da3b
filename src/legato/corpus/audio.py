"""Audio files outside a corpus: what a model transcribes, and what a voice speaks."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

from legato.corpus.decoders import TRUNCATED, AudioError
from legato.corpus.mending import QUIET, read_sounds
from legato.corpus.rows import Recording
from legato.corpus.spans import mono, to_float, to_pcm
from legato.files import atomic
from legato.progress import log

OPENING_SECONDS = 60  # from which it is told whether a file needs mending


def stream(path: Path, rate: int) -> Iterator[np.ndarray]:
    """The file's samples as float32, mixed and mended as in a store. A cut-off file gets a warning."""
    recording, scale = _mending_of(Recording(path), rate)
    try:
        for block, _ in mono(recording, rate):
            yield to_float(block) if scale == 1 else to_float(block) * np.float32(scale)
    except AudioError as error:
        if error.reason != TRUNCATED:
            raise
        log.warning(str(error))


def _mending_of(recording: Recording, rate: int) -> tuple[Recording, float]:
    """The channels and the scale that suit the recording's opening."""
    ((_, opening),) = read_sounds(recording, rate, [(0, OPENING_SECONDS * rate)])
    if isinstance(opening, AudioError):
        return recording, 1.0
    scale = opening.scale
    for reason, done in opening.mends:
        if reason == QUIET and len(opening.samples) == OPENING_SECONDS * rate:
            scale = 1.0  # what follows may be loud
        else:
            log.warning(f"{recording}: {reason}: {done}.")
    return opening.recording, scale


def resample(samples: np.ndarray, native: int, rate: int) -> np.ndarray:
    return samples if native == rate else soxr.resample(samples, native, rate)


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    content = io.BytesIO()  # libsndfile would not say that a disk is full
    soundfile.write(content, to_pcm(samples), rate, "PCM_16", format="WAV")
    with atomic(path) as temporary:
        temporary.write_bytes(content.getbuffer())
