"""Cuts a corpus into blocks of work. Every process that packs it finds the same blocks."""

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby

from legato.corpus.rows import Rejected, Row, Rows

FEWEST_ROWS, MOST_ROWS = 16, 2048  # in a block, which becomes a shard and is what a killed pack loses
USUAL_BLOCKS = 64  # enough to keep many cores busy on a small corpus
EMBEDDED_BYTES = 2**25  # of audio that a block may hold in memory

Job = list[tuple[int, Row | Rejected]]  # the rows of one recording, with their positions in the corpus
Block = list[Job]


def blocks(rows: Rows, count: int) -> Iterator[Block]:
    limit = min(MOST_ROWS, max(FEWEST_ROWS, count // USUAL_BLOCKS))
    block: Block = []
    size = held = 0
    for job in _jobs(rows):
        block.append(job)
        size += len(job)
        held += sum(len(row.audio.content or b"") for _, row in job if isinstance(row, Row))
        if size >= limit or held >= EMBEDDED_BYTES:
            yield block
            block, size, held = [], 0, 0
    if block:
        yield block


def _jobs(rows: Rows) -> Iterator[Job]:
    """Segments wait on disk until all are known, so a recording is decoded once wherever its rows stand."""
    with closing(sqlite3.connect("")) as spool:  # a private temporary file, so its pickles are Legato's own
        spool.execute("CREATE TABLE segments (position INTEGER PRIMARY KEY, recording, row)")
        for position, row in enumerate(rows):
            if isinstance(row, Row) and row.is_segment and row.audio.content is None:
                values = position, ascii(row.audio), pickle.dumps(row)
                spool.execute("INSERT INTO segments VALUES (?, ?, ?)", values)
            else:
                yield [(position, row)]
        query = (
            "SELECT min(position) OVER (PARTITION BY recording), position, row FROM segments ORDER BY 1, 2"
        )
        for _, segments in groupby(spool.execute(query), key=lambda segment: segment[0]):
            yield [(position, pickle.loads(row)) for _, position, row in segments]
