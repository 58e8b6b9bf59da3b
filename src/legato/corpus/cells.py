"""Splits a line of a table into cells. Unlike in the csv module, a stray quote never swallows other rows."""

import re
from enum import Enum, auto
from functools import cache

WRAPPED = re.compile(r'"((?:[^"]|"")*+)"')


class Quoting(Enum):
    CSV = auto()  # quotes may hide separators and line ends
    WRAPPED = auto()  # they hide nothing, but a cell that is wrapped whole is unwrapped
    LITERAL = auto()  # they are text, unless they are unmistakably a spreadsheet's


@cache
def _quoted(separator: str) -> re.Pattern[str]:
    return re.compile(rf' *"((?:[^"]|"")*+)" *(?={re.escape(separator)}|\Z)')


def split_cells(line: str, separator: str, quoting: Quoting = Quoting.CSV, most: int = -1) -> list[str]:
    """Stripped cells. The last of `most` takes the rest of the line, separators and all."""
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator, max(-1, most - 1))]
    if quoting is Quoting.CSV or _quoted(separator).match(line):  # only a CSV writer quotes a first cell
        return _csv_cells(line, separator, most)
    return [_unwrap(cell.strip(), quoting) for cell in line.split(separator, max(-1, most - 1))]


def _unwrap(cell: str, quoting: Quoting) -> str:
    if (wrapped := WRAPPED.fullmatch(cell)) and (quoting is Quoting.WRAPPED or '""' in wrapped[1]):
        return wrapped[1].replace('""', '"').strip()
    return cell


def _csv_cells(line: str, separator: str, most: int) -> list[str]:
    cells: list[str] = []
    start = 0
    while start <= len(line):
        last, quoted = len(cells) + 1 == most, _quoted(separator).match(line, start)
        if quoted and not (last and line[quoted.end() :].strip(separator + " ")):
            cell, end = quoted[1].replace('""', '"'), len(line) if last else quoted.end()
        else:
            end = line.find(separator, start)
            end = len(line) if last or end < 0 else end
            cell = line[start:end]
        cells.append(cell.strip())
        start = end + 1
    return cells


def leaves_quote_open(line: str, separator: str) -> bool:
    """Whether a cell starts with a quote that the line does not close."""
    if line.count('"') % 2 == 0:
        return False
    return bool(re.search(rf'(?:^|{re.escape(separator)}) *"(?:[^"]|"")*+\Z', line))
