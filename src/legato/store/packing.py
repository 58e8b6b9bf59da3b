"""Decodes, resamples and checks every clip of a corpus, once."""

import os
import shutil
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import soundfile
from filelock import FileLock

from legato.corpus.audio import UNKNOWN_LENGTH, AudioError, read_spans
from legato.corpus.rows import Rejected, Row
from legato.errors import LegatoError
from legato.files import PARTIAL, atomic, cache_folder, read_versioned, remove, writing
from legato.machine import granted_cores
from legato.progress import Bar, amount, log, plural
from legato.store import layout
from legato.store.reader import Store, is_store
from legato.store.survey import Survey
from legato.store.writer import Placed, StoreWriter

DEFAULT_RATE = 16_000
WINDOW = 50_000  # rows held at a time; segments of one recording within a window share one decoding
OVERRUN_SECONDS = 0.1  # manifests round their times, so a last segment may end a little past the file

PathLike = str | os.PathLike[str]
Source = PathLike | Store
Decoded = list[np.ndarray | Rejected]


def pack(sources: PathLike | Sequence[PathLike], out: PathLike, sample_rate: int = DEFAULT_RATE) -> Store:
    """Pack one or more corpora into the store `out`. Packing the same again returns the store as it is."""
    paths = [Path(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    if not paths:
        raise LegatoError("Name at least one corpus to pack.")
    if not 1000 <= sample_rate <= 384_000:
        raise LegatoError(f"The sample rate must be from 1000 to 384000 Hz, not {sample_rate}.")
    if packed := next(filter(is_store, paths), None):
        raise LegatoError(f"{packed} is a store already. Use it as it is, or pack the corpus it came from.")
    survey, target = Survey(paths, sample_rate), Path(out)
    if is_store(target):
        if read_versioned(target / layout.HEADER, "store", layout.VERSION).get("origin") != survey.origin:
            raise LegatoError(
                f"{target} holds another corpus or sample rate, and a store never changes. "
                "Choose another --out, or remove it first."
            )
    elif target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise LegatoError(f"{target} exists and is not a store. Choose another --out.")
    else:
        _write(survey, target.resolve())
    return _opened(target, survey)


def open_source(source: Source, sample_rate: int | None = None) -> Store:
    """A store as it is, or any other corpus through the cache."""
    if not isinstance(source, Store) and not is_store(Path(source)):
        return _cached(Survey([Path(source)], sample_rate or DEFAULT_RATE))
    store = source if isinstance(source, Store) else Store(source)
    if sample_rate not in (None, store.sample_rate):
        raise LegatoError(
            f"The store {store.path} is at {store.sample_rate} Hz and the model needs {sample_rate} Hz. "
            f"Pack the corpus again with --sample-rate {sample_rate}."
        )
    return store


def _cached(survey: Survey) -> Store:
    target = cache_folder() / "stores" / survey.origin
    if not is_store(target):
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(target.with_suffix(".lock")):
                if not is_store(target):
                    for abandoned in target.parent.glob(f".{target.name}.*{PARTIAL}"):
                        remove(abandoned)
                    _write(survey, target)
    return _opened(target, survey)


def _opened(target: Path, survey: Survey) -> Store:
    store = Store(target)
    if reasons := Counter(entry["reason"] for entry in store.rejected()):
        counted = ", ".join(f"{reason} ({count:,})" for reason, count in reasons.most_common())
        log.warning(
            f"Rejected {reasons.total():,} of {plural(survey.count, 'clip')} in {survey.name}: {counted}. "
            f"They are listed in {target / layout.REJECTED}"
        )
    return store


def _write(survey: Survey, target: Path) -> None:
    if not survey.count:
        raise LegatoError(f"{survey.name} lists no clips.")
    with atomic(target) as folder:
        _check_space(survey, target)
        with StoreWriter(folder, survey.sample_rate) as writer:
            _fill(writer, survey)
            if not writer.clips:
                raise LegatoError(
                    f"{survey.name} has no usable clip among {survey.count:,}. "
                    f"The first: {writer.first_rejected}"
                )
            writer.finish(survey.format, survey.origin)
    log.info(
        f"Packed {plural(writer.clips, 'clip')} ({amount(Store(target).seconds.sum())}) of {survey.name}"
    )


def _check_space(survey: Survey, target: Path) -> None:
    """Estimate the store's size from the headers of a sample of the rows."""
    sample = list(islice(survey.rows(), 0, None, max(1, survey.count // 200)))
    seconds = sum(_stated_seconds(row) for row in sample if isinstance(row, Row)) * survey.count / len(sample)
    needed = seconds * survey.sample_rate * layout.SAMPLE_BYTES
    if needed > (free := shutil.disk_usage(target.parent).free):
        raise LegatoError(
            f"Packing {survey.name} needs about {needed / 1e6:,.0f} MB, and {target.parent} has "
            f"{free / 1e6:,.0f} MB free. Free some space, or point --out or LEGATO_CACHE at a larger disk."
        )


def _stated_seconds(row: Row) -> float:
    try:
        with soundfile.SoundFile(row.audio) as file:
            whole = file.frames / file.samplerate if file.frames < UNKNOWN_LENGTH else 0.0
    except (soundfile.SoundFileError, TypeError, ValueError):
        return 0.0
    return max(0.0, min(whole - row.start, row.seconds or whole))


def _fill(writer: StoreWriter, survey: Survey) -> None:
    rows, done, bad = survey.rows(), 0, 0
    with Bar("Packing", survey.count) as bar:
        while window := list(islice(rows, WINDOW)):
            outcomes: dict[int, Placed | Rejected] = {}
            for position, outcome in _place(window, writer, survey.sample_rate):
                outcomes[position] = outcome
                done, bad = done + 1, bad + isinstance(outcome, Rejected)
                bar.update(done, f"{bad} rejected" if bad else "")
            writer.record([outcomes[position] for position in range(len(window))])


def _place(
    window: list[Row | Rejected], writer: StoreWriter, rate: int
) -> Iterator[tuple[int, Placed | Rejected]]:
    recordings: dict[Path, dict[int, Row]] = defaultdict(dict)
    for position, row in enumerate(window):
        if isinstance(row, Rejected):
            yield position, row
        else:
            recordings[row.audio][position] = row
    decoded = _decode_ahead((list(rows.values()) for rows in recordings.values()), rate)
    for rows, results in zip(recordings.values(), decoded, strict=True):
        for (position, row), result in zip(rows.items(), results, strict=True):
            yield position, result if isinstance(result, Rejected) else writer.place(row, result)


def _decode_ahead(recordings: Iterable[list[Row]], rate: int) -> Iterator[Decoded]:
    """Decode in order, a few recordings ahead. The decoders release the interpreter lock: threads suffice."""
    cores = granted_cores()
    pending: deque[Future[Decoded]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for rows in recordings:
            pending.append(pool.submit(_decode, rows, rate))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _decode(rows: list[Row], rate: int) -> Decoded:
    starts = [round(row.start * rate) for row in rows]
    spans = [
        (start, None if row.seconds is None else start + round(row.seconds * rate))
        for start, row in zip(starts, rows, strict=True)
    ]
    try:
        clips = read_spans(rows[0].audio, rate, spans)
    except AudioError as error:
        return [Rejected(row.file, row.line, error.reason, error.detail) for row in rows]
    return [_checked(row, samples, rate) for row, samples in zip(rows, clips, strict=True)]


def _checked(row: Row, samples: np.ndarray, rate: int) -> np.ndarray | Rejected:
    if (row.start and not len(samples)) or len(samples) / rate < (row.seconds or 0) - OVERRUN_SECONDS:
        return row.rejected("segment runs past the end of the recording")
    return samples if len(samples) else row.rejected("audio is empty")
