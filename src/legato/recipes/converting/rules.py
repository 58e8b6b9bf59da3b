"""A conversion, and the kinds of rule that fill it in. Every setting ends in a note."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from legato.encoding import read_text
from legato.recipes.files import Keys

STATES = TRANSLATED, NEEDLESS, UNSUPPORTED = "translated", "no longer needed", "unsupported"
OFF: tuple[Any, ...] = None, False, "", "false", "False", "0", "0.0", "none", "None", []


class Note(NamedTuple):
    setting: str
    value: Any
    state: str
    detail: str


@dataclass
class Conversion:
    trainer: str
    source: Path
    settings: dict[str, Any]
    keys: Keys  # starts with `extends` and the old trainer's defaults
    options: dict[str, list[str]] = field(default_factory=dict)  # for the commands, such as "--train"
    notes: list[Note] = field(default_factory=list)
    shell: bool = False  # its paths may hold variables

    def set(self, keys: Keys, remark: str = "") -> tuple[str, str]:
        self.keys |= keys
        shown = (
            f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in keys.items()
        )
        return TRANSLATED, " ".join(shown).replace("=None", "=null") + (f" ({remark})" if remark else "")

    def find(self, path: str) -> Path | None:
        """From here, or beside the converted file."""
        given = Path(os.path.expandvars(path) if self.shell else path).expanduser()
        places = given, self.source.parent / given, self.source.parent / given.name
        return next((place.resolve() for place in places if place.is_file()), None)


Rule = Callable[[Conversion, Any], tuple[str, str]]


def unknown(_: Conversion, value: Any) -> tuple[str, str]:
    return (NEEDLESS, "it is off") if value in OFF else (UNSUPPORTED, "Legato does not know this setting")


def boolean(value: Any) -> bool:
    return ["false", "true", "0", "1", "no", "yes"].index(str(value).lower()) % 2 == 1


def number(value: Any) -> float:
    """PyYAML reads 1e-9 as text."""
    if isinstance(value, bool) or not math.isfinite(result := float(value)):
        raise ValueError
    return int(result) if result.is_integer() and abs(result) < 2**53 else result


def paths(value: Any) -> list[str]:
    if value is True:  # a flag whose value was left out
        raise TypeError
    return [str(path) for path in (value if isinstance(value, list) else str(value or "").split(",")) if path]


def key(name: str, convert: Callable[[Any], Any] = number, remark: str = "") -> Rule:
    return lambda conversion, value: conversion.set({name: convert(value)}, remark)


def beta(position: int) -> Rule:
    def rule(conversion: Conversion, value: Any) -> tuple[str, str]:
        betas = list(conversion.keys["optimizer.betas"])
        betas[position] = number(value)
        return conversion.set({"optimizer.betas": betas})

    return rule


def option(
    name: str, convert: Callable[[Conversion, Any], list[str]] = lambda _, value: paths(value)
) -> Rule:
    """For a command. "test" is the source of `legato evaluate`."""

    def rule(conversion: Conversion, value: Any) -> tuple[str, str]:
        if not (values := convert(conversion, value)):
            return NEEDLESS, "it is empty"
        conversion.options[name] = values
        return TRANSLATED, "`legato evaluate`" if name == "test" else name

    return rule


def weight(name: str) -> Rule:
    return option(name, lambda _, value: [f"{round(number(value), 4)}"])


def run_folder(conversion: Conversion, value: Any) -> tuple[str, str]:
    """A folder of its own, since the old one holds the old trainer's files."""
    if isinstance(value, list | bool):
        raise TypeError
    return option("--out")(conversion, [f"{str(value).rstrip('/')}/legato"] if value else [])


def alphabet(conversion: Conversion, value: Any) -> tuple[str, str]:
    if not value:
        return NEEDLESS, "the alphabet is learnt from the corpus"
    if (path := conversion.find(str(value))) is None:
        return UNSUPPORTED, "the file is not here, so the corpus gives the symbols; or set model.text.file"
    lines = [line for line in read_text(path).splitlines() if not line.startswith("#")]
    capitals = path.suffix != ".characters" and any(line != line.lower() for line in lines)
    return conversion.set(
        {"model.text.file": str(path)} | ({"model.text.lowercase": False} if capitals else {})
    )


def needless(why: str) -> Rule:
    return lambda *_: (NEEDLESS, why)


def unsupported(why: str) -> Rule:
    return lambda _, value: (NEEDLESS, "it is off") if value in OFF else (UNSUPPORTED, why)


def only(*values: Any) -> Rule:
    """Legato's model has no other."""
    known = [str(value).lower() for value in values]
    return lambda _, value: (
        (TRANSLATED, "as in Legato's model")
        if str(value).lower() in known
        else (UNSUPPORTED, f"Legato has {known[0]}")
    )


def choice(name: str, choices: Mapping[str, Any]) -> Rule:
    return lambda conversion, value: (
        conversion.set({name: choices[value]})
        if value in choices
        else (UNSUPPORTED, f"Legato has {', '.join(choices)}")
    )


PACKED = needless("the corpus is decoded once into a store, and features are computed on the device")
SHUFFLED = needless("every epoch is shuffled, in batches of similar length")
RUN_FOLDER = needless("the run folder holds checkpoints, logs and TensorBoard's files")
PROGRESS = needless("progress is a bar on a terminal, and plain lines in a log")
GPUS = needless("every visible GPU is used")
SCORING = needless("scoring sizes its own batches")
