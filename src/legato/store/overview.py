"""What a store holds, in figures."""

from collections import Counter
from typing import Any

import numpy as np

from legato.store.reader import Clip, Store
from legato.text.normalise import normalise

Problem = dict[str, Any]  # file, line, reason and detail, as in rejected.jsonl

QUANTILES = {"shortest": 0, "median": 0.5, "95%": 0.95, "longest": 1}


def problem_with(clip: Clip, reason: str) -> Problem:
    return {"file": clip.file, "line": clip.line, "reason": reason, "detail": clip.id}


def overview(store: Store) -> dict[str, Any]:
    symbols: Counter[str] = Counter()
    speakers: set[str | None] = set()
    problems = store.rejected()
    for clip in store:
        symbols.update(text := normalise(clip.text))
        speakers.add(clip.speaker)
        if not text:
            problems.append(problem_with(clip, "empty transcript"))
    return {
        "format": store.format,
        "clips": len(store),
        "seconds": float(store.seconds.sum()),
        "sample_rate": store.sample_rate,
        "lengths": {name: float(np.quantile(store.seconds, share)) for name, share in QUANTILES.items()},
        "speakers": len(speakers - {None}),
        "alphabet": dict(sorted(symbols.items())),
        "problems": problems,
    }
