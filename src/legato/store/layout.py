"""The files of a store. docs/formats.md describes them."""

import pyarrow as pa

VERSION = 1
HEADER = "store.json"
INDEX = "index.arrow"
REJECTED = "rejected.jsonl"
SAMPLE = "<i2"
SAMPLE_BYTES = 2

SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("text", pa.string()),
        ("speaker", pa.string()),
        ("samples", pa.int64()),
        ("shard", pa.int32()),
        ("offset", pa.int64()),
        ("file", pa.int32()),
        ("line", pa.int64()),
    ]
)


def shard_name(number: int) -> str:
    return f"audio-{number:05}.pcm"
