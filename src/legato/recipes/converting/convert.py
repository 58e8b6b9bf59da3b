"""Tells which trainer a file is for, and writes its recipe and its commands."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from legato.errors import LegatoError
from legato.files import atomic
from legato.recipes.converting import coqui_stt, coqui_tts, tensorflowasr, wav2letter
from legato.recipes.converting.flags import read_flags
from legato.recipes.converting.rules import Conversion
from legato.recipes.files import flatten, nest, parse
from legato.recipes.loading import load_recipe

LARGEST = 2**20  # bytes
HEADING = "# Converted from the settings of "
TRAINING = "--train", "--valid", "--init", "--out"


def read(source: Path) -> Conversion:
    text = _text(source)
    if re.search(r"^(speech|model)_config:", text, re.M):
        return tensorflowasr.convert(source, dict(flatten(parse(source))))
    flags = _json(source, text) if text.lstrip().startswith("{") else read_flags(source, text)
    if "model" in flags and "audio" in flags:
        return coqui_tts.convert(source, dict(flatten(flags)))
    for name in "flagsfile", "flagfile":  # the command line overrides them
        if isinstance(named := flags.get(name), str):
            if (path := Conversion("", source, {}, {}, shell=True).find(named)) is None:
                raise LegatoError(f"{source} names {named}, which is not there. Put it beside that file.")
            flags = read_flags(path, _text(path)) | flags
    flags.pop("flagfile", None)
    if {"arch", "criterion", "tokens", "batchsize"} & flags.keys():
        return wav2letter.convert(source, flags)
    if {"train_files", "n_hidden", "alphabet_config_path", "train_batch_size"} & flags.keys():
        return coqui_stt.convert(source, flags)
    raise LegatoError(
        f"{source} is not a command or flags file of Coqui STT or wav2letter, "
        "nor a config of TensorFlowASR, Mozilla TTS or Coqui TTS."
    )


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file.read(LARGEST).decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LegatoError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from error


def _json(path: Path, text: str) -> dict[str, Any]:
    """Mozilla TTS's files have comments."""
    try:
        return dict(json.loads(re.sub(r'("(?:[^"\\]|\\.)*")|//.*', lambda found: found[1] or "", text)))
    except ValueError as error:
        raise LegatoError(f"{path} is not valid JSON: {error}.") from error


def write(conversion: Conversion, out: Path) -> None:
    """A file that is already there may have been edited since, so only an equal one is replaced."""
    keys = dict(conversion.keys)
    load_recipe(keys.pop("extends"), keys, where=f"what {conversion.source} comes to")
    body = yaml.safe_dump(nest(conversion.keys), sort_keys=False, allow_unicode=True)
    content = f"{HEADING}{conversion.trainer}\n{body}".encode()
    if out.exists() and not (out.is_file() and out.read_bytes() == content):
        raise LegatoError(f"{out} exists already. Choose another --out, or remove it.")
    with atomic(out) as temporary:
        temporary.write_bytes(content)


def commands(conversion: Conversion, recipe: Path) -> list[str]:
    """The one that trains, then those that evaluate."""
    options = {"--train": ["SOURCE"], "--out": [f"runs/{recipe.stem}"]} | conversion.options
    quote = _quote_around_variables if conversion.shell else shlex.quote

    def words(names: Any) -> str:
        return "".join(f" {name} {quote(value)}" for name in names for value in options.get(name, []))

    decoding = words(name for name in options if name not in (*TRAINING, "test"))
    if "--lm" not in options and "--lm-" in decoding:
        decoding = f" --lm LM{decoding}"
    tests = options.get("test", ["SOURCE"] if decoding else [])
    return [
        f"legato train {shlex.quote(str(recipe))}{words(TRAINING)}",
        *(f"legato evaluate {quote(options['--out'][0])} {quote(test)}{decoding}" for test in tests),
    ]


def _quote_around_variables(word: str) -> str:
    """A plain variable still expands, as in the old command. All else is literal."""
    parts = re.split(r"(\$\w+|\$\{\w+\})", re.sub(r"^~(?=/)", "$HOME", word))
    return "".join(f'"{part}"' if n % 2 else shlex.quote(part) for n, part in enumerate(parts) if part)
