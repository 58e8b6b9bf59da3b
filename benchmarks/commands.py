"""Runs the `legato` command as a user would, and measures it from outside."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Run:
    result: dict[str, Any]  # the last line of its JSON
    seconds: float
    peak_mb: float


def run_legato(*words: object) -> Run:
    started = time.perf_counter()
    command = [sys.executable, "-m", "legato", *map(str, words), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return Run(
        json.loads(output.splitlines()[-1]), time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6
    )
