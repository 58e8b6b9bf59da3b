"""What every benchmark needs: the corpora, a fresh process, and a table."""

import multiprocessing
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from legato.machine import granted_cores

T = TypeVar("T")


def corpus(name: str) -> Path:
    path = Path(os.environ.get("LEGATO_CORPORA", "")) / name
    if not os.environ.get("LEGATO_CORPORA") or not path.exists():
        sys.exit(f"This benchmark reads {name} from the folder in LEGATO_CORPORA. See docs/benchmarks.md.")
    return path


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder, which also holds the cache: no benchmark profits from an earlier one."""
    with tempfile.TemporaryDirectory(prefix="legato-bench-") as folder:
        os.environ["LEGATO_CACHE"] = str(Path(folder) / "cache")
        yield Path(folder)


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """Peak memory, allocator settings and thread pools then belong to this call alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def memory_mb(field: str = "VmHWM") -> float:
    """This process's peak resident memory, or with "VmRSS" its present one. Linux only."""
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def announce(title: str, *packages: str) -> None:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    bf16 = "with" if info.exists() and "_bf16" in info.read_text() else "without"
    versions = "".join(f", {package} {version(package)}" for package in packages)
    processor = found[1] if found else platform.machine()
    print(f"{title}\n{processor}, {granted_cores()} cores {bf16} bf16{versions}\n")


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, as the docs show it."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in header, ["-" * width for width in widths], *rows:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    print(flush=True)
