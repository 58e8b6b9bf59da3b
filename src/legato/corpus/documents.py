"""Records from JSON lines, a JSON array or YAML. Numbers stay as they were written: `007` may be a name."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

from legato.corpus import limits
from legato.corpus.compression import first_bytes
from legato.corpus.encoding import is_binary, wide_or_marked
from legato.corpus.lines import numbered_lines, whole_text
from legato.corpus.rows import Rejected
from legato.corpus.source import Reading
from legato.errors import LegatoError

Record = dict[str, Any]
Records = Iterator[tuple[int, Record] | Rejected]

DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
BETWEEN = re.compile(r"[\s,\[\]]*")
WHOLE_JSON = re.compile(r"\s*(\[\s*[{\[\]]|\{\s*\n)")
YAML_LIST = re.compile(r"^- +\w+:( |$)", re.MULTILINE)
JSON_KEY = re.compile(r'[{,]\s*"([^"\n]{1,80})"\s*:')
YAML_KEY = re.compile(r"^[- ]*(\w+):", re.MULTILINE)


def first_keys(path: Path) -> list[str]:
    """The keys, at any depth, near the start of a JSON or YAML list. Other files have none."""
    head = _head(path)
    if _is_json(head):
        if WHOLE_JSON.match(head) and _too_deep(head):
            raise _nested(path)
        return list(dict.fromkeys(JSON_KEY.findall(head)))
    return list(dict.fromkeys(YAML_KEY.findall(head))) if YAML_LIST.search(head[:1000]) else []


def records(path: Path, reading: Reading) -> Records:
    head = _head(path)
    if WHOLE_JSON.match(head):
        return _json_document(path, whole_text(path, reading, limits.JSON_DOCUMENT))
    if not _is_json(head) and YAML_LIST.search(head[:1000]):
        return _yaml_document(path, whole_text(path, reading, limits.YAML_DOCUMENT))
    lines = numbered_lines(path, reading)
    return (line if isinstance(line, Rejected) else parse_record(path, *line) for line in lines)


def _head(path: Path) -> str:
    head = first_bytes(path)
    if is_binary(head[:1024]):
        return ""
    return head.decode(wide_or_marked(head[:1024]) or "utf-8", "replace").lstrip("\ufeff")


def _is_json(head: str) -> bool:
    return bool(WHOLE_JSON.match(head) or re.search(r'(^|[\r\n])\s*\{\s*"', head[:4000]))


def parse_record(path: Path, number: int, text: str) -> tuple[int, Record] | Rejected:
    if _too_deep(text):
        return Rejected(path, number, "line is not JSON", f"nested deeper than {limits.NESTING} levels")
    try:
        record = DECODER.decode(text.rstrip().removesuffix(","))
    except ValueError as error:
        return Rejected(path, number, "line is not JSON", str(error))
    return (
        (number, record) if isinstance(record, dict) else Rejected(path, number, "line is not a JSON object")
    )


def _too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= limits.NESTING:
        return False
    steps = (
        (text[token.start()] in "[{") - (text[token.start()] in "]}")
        for token in STRING_OR_BRACKET.finditer(text)
    )
    return any(depth > limits.NESTING for depth in accumulate(steps))


def _json_document(path: Path, text: str) -> Records:
    if _too_deep(text):
        raise _nested(path)
    start, end, line = 0, 0, 1
    while (gap := BETWEEN.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise LegatoError(
                f"{path}, line {error.lineno}: this is not valid JSON ({error.msg})."
            ) from error
        yield (
            (line, record) if isinstance(record, dict) else Rejected(path, line, "line is not a JSON object")
        )


class _Loader(yaml.BaseLoader):
    """Builds only strings, lists, mappings and None."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("null", "~") else super().construct_scalar(node)


def _yaml_document(path: Path, text: str) -> Records:
    loader = _Loader(text)
    try:
        _check_yaml_depth(path, text)
        for node in getattr(loader.get_single_node(), "value", []):
            record, line = loader.construct_object(node, deep=True), node.start_mark.line + 1
            yield (
                (line, record) if isinstance(record, dict) else Rejected(path, line, "item is not a mapping")
            )
    except (yaml.YAMLError, AttributeError) as error:
        raise LegatoError(f"{path} is not a valid YAML list: {' '.join(str(error).split())}") from error


def _check_yaml_depth(path: Path, text: str) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > limits.NESTING:
            raise _nested(path)


def _nested(path: Path) -> LegatoError:
    return LegatoError(f"{path} is nested deeper than {limits.NESTING} levels, which is the limit.")
