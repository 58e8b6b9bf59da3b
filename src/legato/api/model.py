"""`legato.load`: a trained model, ready to transcribe and to be scored."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from legato.api.budget import fits_within, memory_budget
from legato.api.run_folder import RECIPE
from legato.corpus.audio import resample, stream
from legato.corpus.source import PathLike
from legato.decoding.pauses import pieces
from legato.distributed.devices import device_for, share_of_cores
from legato.distributed.world import World
from legato.errors import LegatoError
from legato.files import read_versioned, write_json
from legato.models.recognition import RecognitionTask
from legato.progress import Bar
from legato.recipes.loading import load_recipe
from legato.store.packing import Source, open_source
from legato.text.files import saved_tokenizer
from legato.training.checkpoints import WEIGHTS, load_weights
from legato.training.history import finite
from legato.training.scoring import SECONDS_PER_RANK, Scorer

VERSION = 1
HEADER = "model.json"
LONGEST_PIECE = 30.0  # seconds, whatever the model was trained on: attention grows with the square


def write_header(folder: Path, longest_clip: float) -> None:
    write_json(folder / HEADER, {"kind": "model", "version": VERSION, "longest_clip": longest_clip})


def find_model(path: Path) -> Path:
    """The model folder that `path` is, or that the run at `path` has."""
    folder = path / "model" if (path / "model" / HEADER).is_file() else path
    if not (folder / HEADER).is_file():
        problem = "is not a run folder or its model/ folder" if path.exists() else "does not exist"
        raise LegatoError(f"{path} {problem}. Give the --out of a `legato train`.")
    read_versioned(folder / HEADER, "model", VERSION)
    if not (folder / WEIGHTS).is_file():
        raise LegatoError(f"{folder} has no weights yet. They are written with the run's first checkpoint.")
    return folder


def load(path: PathLike, device: torch.device | str | None = None) -> "Model":
    """Load a run folder or its `model/` folder, by default onto a GPU if there is one."""
    if device is not None and torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise LegatoError(f"PyTorch sees no GPU here, so it cannot use {device}. Leave the device out.")
    folder = find_model(Path(path))
    settings = load_recipe(folder / RECIPE).model
    if settings is None:
        raise LegatoError(
            f"{path} was trained from a Task in Python, which Legato cannot rebuild. "
            f"Make the task, and give it safetensors.torch.load_file({str(folder / WEIGHTS)!r})."
        )
    task = settings.build(saved_tokenizer(folder, settings.text.lowercase))
    load_weights(task, folder / WEIGHTS)
    longest = read_versioned(folder / HEADER, "model", VERSION)["longest_clip"]
    return Model(task, device_for() if device is None else torch.device(device), longest)


class Model:
    """`task` is the network. Inference runs in float32."""

    def __init__(self, task: RecognitionTask, device: torch.device, longest_clip: float) -> None:
        self.task, self.sample_rate = task.to(device).eval(), task.sample_rate
        self._device, self._longest = device, min(longest_clip, LONGEST_PIECE)

    def transcribe(self, audio: PathLike | np.ndarray | torch.Tensor, sample_rate: int | None = None) -> str:
        """The text of a file, or of mono samples at `sample_rate` (by default the model's).

        Audio longer than the clips that the model was trained on is cut at pauses as it is read.
        """
        if isinstance(audio, str | os.PathLike):
            blocks: Iterable[np.ndarray] = stream(Path(audio), self.sample_rate)
        else:
            blocks = [resample(_samples(audio), sample_rate or self.sample_rate, self.sample_rate)]
        with share_of_cores():
            groups = self._groups(pieces(blocks, self.sample_rate, self._longest))
            return " ".join(text for group in groups for text in self._recognise(group) if text)

    def evaluate(self, source: Source) -> dict[str, Any]:
        """`clips`, `seconds`, `wer`, `cer` and `loss` of a corpus. Every clip is decoded whole."""
        store, world = open_source(source, self.sample_rate), World(self._device)
        scorer = Scorer(self.task, store, world, fits_within(self.task, memory_budget(self.task, world)))
        with share_of_cores(), Bar("Scoring", scorer.steps) as bar:
            measures = {name: finite(value) for name, value in scorer(bar.update).measures.items()}
        return {"clips": len(store), "seconds": float(store.seconds.sum()), **measures}

    def _groups(self, parts: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        group: list[np.ndarray] = []
        for part in parts:
            group.append(part)
            if len(group) * self._longest >= SECONDS_PER_RANK[self._device.type]:
                yield group
                group = []
        if group:
            yield group

    @torch.no_grad()
    def _recognise(self, group: list[np.ndarray]) -> list[str]:
        audio = pad_sequence([torch.tensor(part) for part in group], batch_first=True)
        lengths = torch.tensor([len(part) for part in group])
        return self.task.recognise(audio.to(self._device), lengths.to(self._device))


def _samples(audio: np.ndarray | torch.Tensor) -> np.ndarray:
    if isinstance(audio, torch.Tensor) and audio.is_floating_point():
        audio = audio.float()  # NumPy has no bf16
    samples = audio.detach().cpu().numpy() if isinstance(audio, torch.Tensor) else np.asarray(audio)
    if samples.ndim != 1 or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise LegatoError(f"Give one channel of float or int16 samples, not {samples.dtype} {samples.shape}.")
    if not np.isfinite(samples).all():
        raise LegatoError("The audio has NaN or infinite samples.")
    return samples / np.float32(32768) if samples.dtype == np.int16 else samples.astype(np.float32)
