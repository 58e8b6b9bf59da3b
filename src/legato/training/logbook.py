"""Writes a run's numbers to metrics.jsonl, TensorBoard and the user's trackers."""

import json
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from legato.files import write_text
from legato.trace.events import read_events
from legato.training.calling import Loggers
from legato.training.gallery import Gallery


class Logbook:
    def __init__(self, folder: Path, step: int, loggers: Loggers) -> None:
        """Open the logs at `step`. What a killed run wrote beyond that is about to be redone."""
        path, self._loggers = folder / "metrics.jsonl", loggers
        if path.exists():
            write_text(path, "".join(_line(row) for row in read_events(path) if row["step"] <= step))
        self._file = path.open("a", encoding="utf-8", buffering=1)
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=30)
        self.gallery = Gallery(folder / "samples", self._board)

    def write(self, row: dict[str, Any], samples: list[dict[str, str]]) -> None:
        self._file.write(_line({**row, "samples": samples} if samples else row))
        values = {name: value for name, value in row.items() if name != "step" and value is not None}
        for name, value in values.items():
            tag = name.replace("_", "/", 1) if name.startswith("valid_") else f"train/{name}"
            self._board.add_scalar(tag, value, row["step"])
        self._loggers.call("log", row["step"], values)
        if samples:
            # TensorBoard renders Markdown. In an indented block, transcripts stay text.
            lines = [f"{key}: {value}" for sample in samples for key, value in sample.items()]
            block = "\n".join(f"    {part}" for line in lines for part in line.splitlines())
            self._board.add_text("valid/samples", block, row["step"])

    def close(self) -> None:
        with self._file:
            self.gallery.close()
            self._board.close()
            self._loggers.call("close")


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False) + "\n"
