"""A model folder: all that inference needs. docs/formats.md describes the files."""

import shutil
from pathlib import Path

from legato.api.run_folder import RECIPE
from legato.errors import LegatoError
from legato.files import atomic, read_versioned, write_json
from legato.models.family import ModelSettings
from legato.models.pretrained.base import PretrainedSettings
from legato.recipes.loading import load_recipe
from legato.training.checkpoints import WEIGHTS, read_tensors, write_tensors

VERSION = 1
HEADER = "model.json"
TRANSFORMERS_WEIGHTS = "model.safetensors"


def write_header(folder: Path, longest_clip: float) -> None:
    write_json(folder / HEADER, {"kind": "model", "version": VERSION, "longest_clip": longest_clip})


def longest_clip(folder: Path) -> float:
    return float(read_versioned(folder / HEADER, "model", VERSION)["longest_clip"])


def has_weights(folder: Path) -> bool:
    return (folder / WEIGHTS).is_file() or (folder / TRANSFORMERS_WEIGHTS).is_file()


def is_own(path: Path) -> bool:
    return (path / HEADER).is_file() or (path / "model" / HEADER).is_file()


def find_model(path: Path) -> Path:
    """The model folder that `path` is, or that the run at `path` has."""
    if not is_own(path):
        problem = "is not a run folder or its model/ folder" if path.exists() else "does not exist"
        raise LegatoError(f"{path} {problem}. Give the --out of a `legato train`.")
    folder = path / "model" if (path / "model" / HEADER).is_file() else path
    read_versioned(folder / HEADER, "model", VERSION)
    if not has_weights(folder):
        raise LegatoError(f"{folder} has no weights yet. They are written with the run's first checkpoint.")
    return folder


def settings_of(folder: Path) -> ModelSettings:
    if (settings := load_recipe(folder / RECIPE).model) is None:
        raise LegatoError(
            f"{folder} is of a Task of your own, and loading a model runs no code. "
            f"Make the task, and give it safetensors.torch.load_file({str(folder / WEIGHTS)!r})."
        )
    return settings


def publish(settings: ModelSettings | None, folder: Path, weights: Path) -> None:
    """Make a checkpoint's `weights` those of the model folder."""
    if isinstance(settings, PretrainedSettings):
        with atomic(folder / TRANSFORMERS_WEIGHTS) as temporary:
            write_tensors(settings.published(read_tensors(weights)), temporary)
            shutil.copymode(weights, temporary)
    else:
        with atomic(folder / WEIGHTS) as temporary:
            shutil.copyfile(weights, temporary)


def check_free(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise LegatoError(f"{out} exists already. Choose another --out, or remove it.")
