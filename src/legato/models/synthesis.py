"""What the families on the speaking side share: how they start, and what is asked of them."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from legato.errors import LegatoError
from legato.files import atomic
from legato.models.family import ModelSettings, ShippedTask
from legato.store.mix import Mix

WEIGHTS = "weights.safetensors"
NOTHING_TO_SAY = "no letters or digits in the transcript"


@dataclass(frozen=True)
class Start:
    """What --init names. `settings` are there if it is a model folder of Legato's."""

    path: Path
    settings: ModelSettings | None


class SynthesisSettings(ModelSettings):
    @abstractmethod
    def start(self, clips: Mix, init: Start | None) -> ShippedTask:
        """A model to train on these clips."""

    @abstractmethod
    def reopen(self, folder: Path) -> ShippedTask:
        """From what `save_parts` wrote. It has yet to load its weights."""

    def check_run(self, init: Path | None, speeds: tuple[float, ...]) -> None:
        """Refuse to train in a way that cannot work."""


@dataclass(frozen=True)
class Speech:
    samples: Tensor
    cut_short: bool  # the model did not stop by itself


class Synthesiser(ShippedTask):
    output_rate: int
    language: str | None

    @abstractmethod
    def speaking_as(self, reference: np.ndarray | None, speaker: str | None) -> Callable[[str], Speech]:
        """A function of one cleaned sentence. `reference` is audio at the model's `sample_rate`."""


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise LegatoError(f"Cannot read the weights in {path}: {error}") from error


def write_weights(path: Path, module: nn.Module) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(save(dict(module.state_dict())))


def load_exactly(module: nn.Module, weights: dict[str, Tensor], source: Path, keys: str = "model") -> None:
    wanted = module.state_dict()
    for name in {**wanted, **weights}:
        there, here = (tuple(side[name].shape) if name in side else "absent" for side in (weights, wanted))
        if there != here:
            raise LegatoError(
                f"{source} does not fit this model: {name} is {there} there and {here} here. "
                f"Match the recipe's sizes under `{keys}`."
            )
    module.load_state_dict(weights)
