"""Splits one update among ranks so that they finish together, in pieces that fit in memory."""

import heapq
import math
from collections.abc import Callable

import numpy as np

Time = Callable[[int, float, int], float]
Fits = Callable[[int, float, int], bool]
Span = tuple[int, int]

TOLERANCE = 0.002  # how close to the best limit on a piece's time the search must come


def typical_time(count: int, seconds: float, tokens: int) -> float:
    """A network that is linear in the audio, with attention over it and a joint with the text."""
    return count * seconds * (1 + seconds / 60 + tokens / 600)


def split(
    seconds: np.ndarray, tokens: np.ndarray, ranks: int, time: Time, fits: Fits | None
) -> list[list[np.ndarray]]:
    """For each rank, the positions of the clips in each of its micro-batches."""
    if ranks == 1 and (fits is None or fits(len(seconds), float(seconds.max()), int(tokens.max()))):
        return [[np.arange(len(seconds))]]
    # Neighbours in either order pad each other little; which is better depends on the update.
    orders = [np.lexsort((-tokens, -seconds))]
    if tokens.any():
        orders.append(np.lexsort((-seconds, -tokens)))
    options = [_Row(order, seconds, tokens, time, fits).deal(ranks) for order in orders]
    return min(options, key=lambda option: option[0])[1]


class _Row:
    """Clips in one order, to be cut into runs of neighbours."""

    def __init__(
        self, order: np.ndarray, seconds: np.ndarray, tokens: np.ndarray, time: Time, fits: Fits | None
    ) -> None:
        self._order, self._time, self._fits = order, time, fits
        self._seconds: list[float] = seconds[order].tolist()
        self._tokens: list[int] = tokens[order].tolist()

    def deal(self, ranks: int) -> tuple[float, list[list[np.ndarray]]]:
        """The slowest rank's time, and each rank's pieces. The dearest piece goes to the idlest rank."""
        shares: list[list[np.ndarray]] = [[] for _ in range(ranks)]
        loads = [(0.0, 0, rank) for rank in range(ranks)]
        for span in sorted(self._pieces(ranks), key=self._cost, reverse=True):
            load, count, rank = loads[0]
            shares[rank].append(self._order[slice(*span)])
            heapq.heapreplace(loads, (load + self._cost(span), count + 1, rank))
        return max(loads)[0], shares

    def _pieces(self, ranks: int) -> list[Span]:
        """The fewest pieces that fit and give every rank as many, with the dearest as cheap as can be."""
        best = self._cut(math.inf)
        wanted = min(len(self._order), math.ceil(len(best) / ranks) * ranks)
        low, high = 0.0, max(map(self._cost, best))
        floor = max(self._cost((clip, clip + 1)) for clip in range(0, len(self._order), ranks))
        while high - max(low, floor) > TOLERANCE * high:
            limit = (low + high) / 2
            if len(spans := self._cut(limit, wanted)) <= wanted:
                best, high = spans, limit
            else:
                low = limit
        while len(best) < wanted:
            start, stop = max((span for span in best if span[1] - span[0] > 1), key=self._cost)
            best.remove((start, stop))
            best += [(start, (start + stop) // 2), ((start + stop) // 2, stop)]
        return best

    def _cut(self, limit: float, most: float = math.inf) -> list[Span]:
        """Make each piece as long as `limit` and memory allow, giving up beyond `most` pieces."""
        spans: list[Span] = []
        start, size, total = 0, 1, len(self._order)
        while start < total and len(spans) <= most:
            # A piece is about as long as the one before, so the search starts there.
            stop = min(total, start + size)
            while stop < total and self._allowed((start, stop + 1), limit):
                stop += 1
            while stop > start + 1 and not self._allowed((start, stop), limit):
                stop -= 1
            spans.append((start, stop))
            start, size = stop, stop - start
        return spans

    def _shape(self, span: Span) -> tuple[int, float, int]:
        start, stop = span
        return stop - start, max(self._seconds[start:stop]), max(self._tokens[start:stop])

    def _cost(self, span: Span) -> float:
        return self._time(*self._shape(span))

    def _allowed(self, span: Span, limit: float) -> bool:
        shape = self._shape(span)
        return self._time(*shape) <= limit and (self._fits is None or self._fits(*shape))
